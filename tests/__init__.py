"""The folders mirror `ckptd`, and under `client` those of `ckptd_client`. docs/testing.md describes the rest."""
