"""HTTPS, with certificates that openssl made."""

import ssl
import subprocess
import urllib.request

import pytest

from tests.support.commands import refusal
from tests.support.servers import process_server, wait_until


def write_certificate(stem):
    files = stem.with_suffix(".pem"), stem.with_suffix(".key")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test "
    command += "-addext subjectAltName=IP:127.0.0.1 -passout pass:WORD"
    subprocess.run([*command.split(), "-out", files[0], "-keyout", files[1]], check=True)
    return files


def trusting(certificate, own=None):
    context = ssl.create_default_context(cafile=certificate)
    if own:
        context.load_cert_chain(*own, password="WORD")
    return context


def test_certificates_are_checked_both_ways_and_renewed_without_a_restart(tiny, tmp_path):
    (certificate, _), client = (write_certificate(tmp_path / n) for n in ("server", "client"))
    config, log = tmp_path / "config.yaml", tmp_path / "log"
    config.write_text(
        "ssl-certfile: server.pem\nssl-keyfile: server.key\nssl-keyfile-password: WORD\n"
        "ssl-ca-certs: client.pem\nssl-cert-reqs: 2\n"
    )
    with process_server(tiny, log, "--config", config) as server:

        def status(context):
            url = f"https://127.0.0.1:{server.port}/v1/models"
            with urllib.request.urlopen(url, context=context) as answer:
                return answer.status

        old = trusting(certificate, client)
        assert status(old) == 200
        with pytest.raises(OSError):
            status(trusting(certificate))
        certificate.write_text("damaged")
        wait_until(lambda: "Keeping the old certificate" in log.read_text(), pause=0.05)
        assert status(old) == 200
        write_certificate(tmp_path / "server")
        wait_until(lambda: "Reloaded the certificate" in log.read_text(), pause=0.05)
        assert status(trusting(certificate, client)) == 200
        for context in (old, trusting(certificate)):
            with pytest.raises(OSError):
                status(context)


def test_files_that_cannot_be_used_are_refused_before_the_model_loads(tmp_path):
    certificate, key = write_certificate(tmp_path / "server")
    for flags, named in (
        (["--ssl-certfile", certificate, "--ssl-keyfile", key], "password"),
        (["--ssl-certfile", tmp_path / "absent"], "absent"),
        (["--ssl-keyfile", key], "need --ssl-certfile"),
    ):
        assert named in refusal("serve", "no-such-model", *flags)
