"""botocore's descriptions, read in a quicker way."""

import json

import pytest
from botocore.exceptions import DataNotFoundError
from botocore.loaders import create_loader

from ckptd.stores.s3 import models


def test_they_are_what_botocore_reads_and_the_users_own_come_first(tmp_path):
    (folder := tmp_path / "sso/2999-01-01").mkdir(parents=True)
    (folder / "service-2.json").write_text(json.dumps({"mine": True}))
    ours, stock = models.loader(str(tmp_path)), create_loader(str(tmp_path))
    for model in ("s3", "service-2"), ("s3", "endpoint-rule-set-1"), ("sts", "service-2"):
        assert json.dumps(ours.load_service_model(*model)) == json.dumps(stock.load_service_model(*model))
    assert ours.load_service_model("sso", "service-2") == {"mine": True}
    with pytest.raises(DataNotFoundError):
        ours.load_service_model("sts", "waiters-2")
