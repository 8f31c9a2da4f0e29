"""accelerate's `save_state` and `load_state` through ckptd: `use_ckptd(accelerator, "run")`.

It may import `integrations.common` and below.
"""

from ckptd_client.integrations.accelerate.saving import Saving, use_ckptd

__all__ = ["Saving", "use_ckptd"]
