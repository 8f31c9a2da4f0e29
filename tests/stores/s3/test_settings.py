"""S3 is used as fsspec's and botocore's settings say, by the trainer and by its daemon."""

import base64
import contextlib
import hashlib
import json
from datetime import UTC, datetime, timedelta

import fsspec.config
import pytest
import torch
from botocore.credentials import SSOProvider

from ckptd.connection import control
from ckptd.errors import StoreError
from ckptd.stores import object_settings, open_store
from ckptd.stores.s3 import requester
from ckptd_client import Client, load
from support.proxy import Proxy
from support.s3 import KMS_KEY, Bucket, run_server

DATA = bytes(range(256)) * 5000
ENCRYPTED = {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": KMS_KEY}
KEYS = "aws_access_key_id=testing\naws_secret_access_key=testing-secret\n"


@pytest.fixture
def configure(monkeypatch):
    return lambda **options: monkeypatch.setitem(fsspec.config.conf, "s3", options)


@pytest.fixture
def no_keys(s3_bucket, tmp_path, monkeypatch):
    """Takes the credentials out of the variables, and works in a folder of its own."""
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.chdir(tmp_path)


def exercise(url):
    """Every kind of request."""
    store = open_store(url)
    store.prepare()
    assert store.reuse("run/a", store.write("run/a", DATA), "run/b")
    store.delete(["run/a"])
    assert store.walk("run") == {"run/b": len(DATA)}
    assert store.read("run/b", len(DATA)) == DATA


def save_and_load(url, run="run"):
    with Client(run, store=url) as client:
        client.save({"x": torch.arange(3)}, step=1)
    assert load(run, store=url)["x"].tolist() == [0, 1, 2]


def sent(proxy, header):
    """The values that each kind of request had."""
    values = {}
    for request in proxy.log:
        values.setdefault(request.operation, set()).add(request.headers[header])
    return values


@pytest.mark.parametrize("source", ["conf", "json", "ini", "variable", "variables"])
def test_the_daemon_encrypts_and_pays_however_that_was_asked(
    source, s3_url, s3_proxy, s3_bucket, configure, tmp_path, monkeypatch
):
    options = {"s3_additional_kwargs": ENCRYPTED, "requester_pays": True}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FSSPEC_CONFIG_DIR", ".")
    if source == "conf":
        configure(**options)
    elif source == "json":
        (tmp_path / "s3.json").write_text(json.dumps({"s3": options}))
    elif source == "ini":
        lines = f"[s3]\ns3_additional_kwargs={json.dumps(ENCRYPTED)}\nrequester_pays=True\nanon=False"
        (tmp_path / "s3.ini").write_text(lines)
    elif source == "variable":
        monkeypatch.setenv("FSSPEC_S3", json.dumps(options))
    else:
        monkeypatch.setenv("FSSPEC_S3_S3_ADDITIONAL_KWARGS", json.dumps(ENCRYPTED))
        monkeypatch.setenv("FSSPEC_S3_REQUESTER_PAYS", "true")
    save_and_load(s3_url)
    assert {request.headers["x-amz-request-payer"] for request in s3_proxy.log} == {"requester"}
    heads = [s3_bucket.head(key) for key in s3_bucket.listing()]
    assert len(heads) > 3 and all(head["SSEKMSKeyId"].endswith(KMS_KEY) for head in heads)


def test_a_copy_is_made_like_a_write(s3_url, s3_proxy, s3_bucket, configure):
    configure(s3_additional_kwargs=ENCRYPTED | {"StorageClass": "REDUCED_REDUNDANCY", "acl": "private"})
    exercise(s3_url)
    head = s3_bucket.head("run/b")
    assert head["SSEKMSKeyId"].endswith(KMS_KEY) and head["StorageClass"] == "REDUCED_REDUNDANCY"
    private = {"PUT": {"private"}, "COPY": {"private"}, "GET": {None}, "LIST": {None}, "DELETE": {None}}
    assert sent(s3_proxy, "x-amz-acl") == private


def test_a_customer_key_goes_with_reads_and_both_ends_of_a_copy(configure, tmp_path, monkeypatch):
    key = bytes(range(224, 256))
    configure(s3_additional_kwargs={"SSECustomerAlgorithm": "AES256", "SSECustomerKey": key})
    with run_server(tmp_path, "moto") as server, Proxy(server.url) as proxy:  # MinIO takes such keys only over TLS
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        exercise(Bucket(server.client()).url)
    for suffix, value in ("", key), ("-md5", hashlib.md5(key).digest()):
        expected = {base64.b64encode(value).decode()}
        keys = sent(proxy, f"x-amz-server-side-encryption-customer-key{suffix}")
        assert keys["PUT"] == keys["GET"] == keys["COPY"] == expected
        assert sent(proxy, f"x-amz-copy-source-server-side-encryption-customer-key{suffix}")["COPY"] == expected


def test_a_key_that_cannot_decrypt_is_found_before_any_save(s3_url, s3_proxy, s3_bucket):
    s3_proxy.inject("error", "GET", times=None, status=403, code="AccessDenied")
    with pytest.raises(StoreError, match=r"cannot read .*AccessDenied"):
        open_store(s3_url).prepare()
    assert s3_bucket.listing() == []


@pytest.mark.parametrize("operation", ["GET", "LIST"])
def test_a_server_that_hides_a_fresh_write_is_refused(s3_url, s3_proxy, operation):
    empty = b"<ListBucketResult><IsTruncated>false</IsTruncated></ListBucketResult>"
    reply = {"status": 404, "code": "NoSuchKey"} if operation == "GET" else {"status": 200, "body": empty}
    s3_proxy.inject("error", operation, times=None, **reply)
    with pytest.raises(StoreError, match="does not show what was just written"):
        open_store(s3_url).prepare()


def test_a_profile_beats_the_variables_and_gives_its_own_settings(s3_url, s3_proxy, configure, tmp_path, monkeypatch):
    lines = f"[profile team]\n{KEYS}request_checksum_calculation=when_required"
    (tmp_path / "config").write_text(lines)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "another")
    configure(profile="team")
    save_and_load(s3_url)
    assert all("Credential=testing/" in request.headers["Authorization"] for request in s3_proxy.log)
    assert sent(s3_proxy, "x-amz-checksum-crc32c")["PUT"] == {None}


@pytest.mark.parametrize(
    "options",
    [
        {"key": "testing", "secret": "testing-secret"},
        {"client_kwargs": {"aws_access_key_id": "testing", "aws_secret_access_key": "testing-secret"}},
    ],
)
def test_keys_among_the_options_need_no_others(s3_url, no_keys, configure, options):
    configure(**options)
    exercise(s3_url)


def test_a_public_store_is_read_without_credentials(s3_url, s3_proxy, s3_bucket, configure, monkeypatch):
    s3_bucket.put("run/a", DATA)
    s3_bucket.make_public()
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    configure(anon=True)
    store = open_store(s3_url)
    assert store.children("run") == ["a"] and store.read("run/a", len(DATA)) == DATA
    assert sent(s3_proxy, "Authorization") == {"LIST": {None}, "GET": {None}}


def test_botocores_config_is_kept_beside_ours(s3_url, s3_proxy, configure):
    configure(config_kwargs={"user_agent_extra": "my-team", "s3": {"payload_signing_enabled": True}})
    exercise(s3_url)
    assert all("my-team" in request.headers["User-Agent"] for request in s3_proxy.log)
    assert hashlib.sha256(DATA).hexdigest() in sent(s3_proxy, "x-amz-content-sha256")["PUT"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"s3_additional_kwargs": {"SSEKMSKeyID": KMS_KEY}}, "SSEKMSKeyID, which S3 does not know"),
        ({"s3_additional_kwargs": {"ChecksumAlgorithm": "ADLER"}}, "'ADLER', not one of CRC32C"),
        ({"s3_additional_kwargs": "aws:kms"}, "setting 's3_additional_kwargs'"),
        ({"config_kwargs": {"request_checksum_calculation": "never"}}, "'never', not when_supported"),
        ({"anon": "maybe"}, "neither true nor false"),
        ({"profile": "absent"}, r"profile \(absent\) could not be found"),
        ({"profil": "team"}, "profil"),
        ({"session": object()}, "setting 'session'"),
    ],
)
def test_a_setting_that_cannot_be_applied_is_named_and_nothing_is_sent(s3_url, s3_proxy, configure, options, cause):
    configure(**options)
    with pytest.raises(StoreError, match=cause):
        open_store(s3_url, timeout=600).write("run/a", DATA)
    assert s3_proxy.log == []


def test_when_required_sends_only_md5(s3_url, s3_proxy, monkeypatch):
    s3_proxy.inject("error", "PUT", status=501, code="NotImplemented")
    with pytest.raises(StoreError, match="AWS_REQUEST_CHECKSUM_CALCULATION=when_required"):
        exercise(s3_url)
    s3_proxy.log.clear()
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "WHEN_REQUIRED")
    exercise(s3_url)
    assert [name for request in s3_proxy.log for name in request.headers if "checksum" in name.lower()] == []
    digests = sent(s3_proxy, "Content-MD5")
    assert None not in digests["PUT"] | digests["DELETE"]


@pytest.mark.parametrize("algorithm", ["CRC32", "SHA1", "SHA256", "MD5"])
def test_the_server_catches_damage_with_each_checksum(s3_url, s3_proxy, s3_server, s3_bucket, configure, algorithm):
    if s3_server.kind == "moto":
        pytest.skip("moto does not verify checksums")
    configure(s3_additional_kwargs={"ChecksumAlgorithm": algorithm})
    s3_proxy.inject("corrupt_upload", "PUT")
    open_store(s3_url).write("run/a", DATA)
    assert [request.status for request in s3_proxy.log] == [400, 200]
    assert s3_proxy.log[1].headers["Content-MD5" if algorithm == "MD5" else f"x-amz-checksum-{algorithm}"]
    assert s3_bucket.get("run/a") == DATA


@pytest.mark.parametrize(("status", "code"), [(501, "NotImplemented"), (400, "InvalidArgument"), (403, "AccessDenied")])
def test_a_server_without_bulk_delete_is_asked_for_each_key(s3_url, s3_proxy, s3_bucket, status, code):
    keys = [f"run/{number}" for number in range(20)]
    for key in keys:
        s3_bucket.put(key, b"x")
    bulk = s3_proxy.inject("error", "DELETE", "^$", times=None, status=status, code=code)
    s3_proxy.inject("error", "DELETE", "run/7")
    s3_proxy.inject("error", "DELETE", "absent", status=404, code="NoSuchKey")
    store = open_store(s3_url)
    store.delete([*keys[2:], "absent"])
    store.delete(keys[1:2])
    assert s3_bucket.listing() == ["run/0"]
    assert bulk.hits == 1


@pytest.mark.parametrize(
    "code", ["Throttling", "ThrottlingException", "KMS.ThrottlingException", "RequestLimitExceeded", "TooManyRequests"]
)
def test_throttling_with_status_400_is_waited_out(s3_url, s3_proxy, s3_bucket, code):
    throttled = s3_proxy.inject("error", "PUT", times=2, status=400, code=code)
    open_store(s3_url).write("run/a", DATA)
    assert throttled.hits == 2 and s3_bucket.get("run/a") == DATA


def soon():
    """So near that botocore asks again for every request."""
    return datetime.now(UTC) + timedelta(minutes=5)


@pytest.fixture
def sts(s3_url, no_keys, tmp_path, monkeypatch):
    """A stand-in for STS. It answers with the `faults` that it is given, and from then on with credentials."""
    (tmp_path / "token").write_text("a web identity")
    keys = "<AccessKeyId>testing</AccessKeyId><SecretAccessKey>testing-secret</SecretAccessKey><SessionToken/>"
    result = f"<Credentials>{keys}<Expiration>{soon().isoformat()}</Expiration></Credentials>"
    name = "AssumeRoleWithWebIdentity"
    granted = f"<{name}Response><{name}Result>{result}</{name}Result></{name}Response>"

    def answer(*faults):
        proxy.heal()
        refusals = [
            proxy.inject("error", status=400, body=f"<R><Error><Code>{code}</Code></Error></R>".encode(), times=times)
            for code, times in faults
        ]
        proxy.inject("error", times=None, status=200, body=granted.encode())
        return refusals

    with Proxy("http://127.0.0.1:9") as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL_STS", proxy.url)
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/trainer")
        monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", "token")
        yield answer


def test_an_expired_web_identity_is_waited_for_only_if_it_once_worked(s3_url, s3_bucket, sts):
    sts(("ExpiredTokenException", None))
    with pytest.raises(StoreError, match="ExpiredTokenException"):
        open_store(s3_url, timeout=600).prepare()
    sts()
    store = open_store(s3_url)
    store.prepare()
    for key, each in {"run/a": store, "run/b": open_store(s3_url)}.items():
        refusals = sts(("ExpiredTokenException", 2), ("InvalidIdentityToken", 1))
        each.write(key, DATA)
        assert [fault.hits for fault in refusals] == [2, 1] and s3_bucket.get(key) == DATA


def test_a_start_outlasts_throttling_by_sts(s3_url, sts, monkeypatch):
    (throttled,) = sts(("Throttling", 3))
    # S3 has not answered yet. The time that it has for that runs out long before STS relents.
    monkeypatch.setattr(requester.Requester, "_limit", property(lambda _: 60 if throttled.hits == 3 else 0))
    open_store(s3_url).prepare()
    assert throttled.hits == 3


def test_a_write_waits_for_a_new_sso_login(s3_url, s3_bucket, no_keys, tmp_path, monkeypatch):
    start = "https://sso.invalid/start"
    profile = f"[default]\nsso_start_url={start}\nsso_region=us-east-1\nsso_account_id=1\nsso_role_name=trainer"
    (tmp_path / "config").write_text(profile)
    token = {"accessToken": "a login", "expiresAt": soon().isoformat()}
    (tmp_path / f"{hashlib.sha1(start.encode()).hexdigest()}.json").write_text(json.dumps(token))
    keys = {"accessKeyId": "testing", "secretAccessKey": "testing-secret", "sessionToken": ""}
    granted = json.dumps({"roleCredentials": keys | {"expiration": int(soon().timestamp() * 1000)}}).encode()
    with Proxy("http://127.0.0.1:9") as sso:
        monkeypatch.setattr(SSOProvider, "_SSO_TOKEN_CACHE_DIR", str(tmp_path))
        monkeypatch.setenv("AWS_CONFIG_FILE", "config")
        monkeypatch.setenv("AWS_ENDPOINT_URL_SSO", sso.url)
        sso.inject("error", times=None, status=200, body=granted)
        store = open_store(s3_url)
        store.prepare()
        sso.heal()
        expired = sso.inject("error", times=3, status=401, body=b'{"__type": "UnauthorizedException"}')
        sso.inject("error", times=None, status=200, body=granted)
        store.write("run/a", DATA)
    assert expired.hits == 3 and s3_bucket.get("run/a") == DATA


def test_relative_paths_in_variables_reach_the_daemon(s3_url, sts):
    sts()
    save_and_load(s3_url)


def test_relative_paths_in_a_profile_reach_the_daemon(s3_url, no_keys, tmp_path, monkeypatch):
    keys = {"Version": 1, "AccessKeyId": "testing", "SecretAccessKey": "testing-secret"}
    (tmp_path / "keys.json").write_text(json.dumps(keys))
    (tmp_path / "config").write_text("[default]\ncredential_process=cat keys.json")
    monkeypatch.setenv("AWS_CONFIG_FILE", "config")
    save_and_load(s3_url)


def test_clients_share_a_daemon_only_if_their_settings_mean_the_same(s3_url, configure, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_CONFIG_FILE", "config")
    (tmp_path / "other").mkdir()
    with contextlib.ExitStack() as clients:

        def daemons_with(run):
            clients.enter_context(Client(run, store=s3_url))
            return len(control.running(s3_url))

        monkeypatch.chdir(tmp_path)
        assert daemons_with("first") == daemons_with("alike") == 1
        configure(s3_additional_kwargs=ENCRYPTED)
        assert daemons_with("encrypted") == 2
        monkeypatch.chdir("other")
        assert daemons_with("another-file") == 3


def test_the_order_of_a_setting_s_keys_does_not_set_a_client_apart_from_a_daemon(configure):
    def asking(**metadata):
        configure(s3_additional_kwargs={"Metadata": metadata})
        return object_settings("s3://bucket")

    assert asking(team="ml", cost="7") == asking(cost="7", team="ml") != asking(cost="8", team="ml")


def test_a_served_daemon_without_the_encryption_that_a_client_asks_for_gets_none_of_its_data(s3_url, configure, serve):
    plain = serve(s3_url)
    configure(s3_additional_kwargs=ENCRYPTED)
    with pytest.raises(StoreError, match=r"would not write with .* ServerSideEncryption"):
        Client("run", address=plain.address)
    save_and_load(s3_url)
    assert plain.status().written_bytes == 0
