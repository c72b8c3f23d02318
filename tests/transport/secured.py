"""Servers that ask who is calling: the documented configuration, with TLS, and with JWTs."""

import base64
import json
import os
import re
import ssl
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import nkeys
import trustme

from tests.nats_server import NatsServer
from unknot.transport.nats import Credentials

CONFIG = (Path(__file__).parents[2] / "examples/nats-server.conf").read_text()
SECRET = "hunter2"
PASSWORDS = {name: f"{SECRET}of{name}" for name in ("alpha", "beta", "gamma", "client")}
LOGINS = {name: Credentials(user=name, password=secret) for name, secret in PASSWORDS.items()}


@contextmanager
def documented_server(config=CONFIG):
    variables = {f"{name.upper()}_PASSWORD": password for name, password in PASSWORDS.items()}
    with mock.patch.dict(os.environ, variables), NatsServer(config) as server:
        yield server


def url_of(server, user, password=None):
    return server.url.replace("://", f"://{user}:{password or PASSWORDS[user]}@")


class Certificates:
    """An authority, and the files of a server and a client that it has signed."""

    def __init__(self, folder, host="127.0.0.1"):
        self.folder, authority = folder, trustme.CA()
        folder.mkdir(exist_ok=True)
        authority.cert_pem.write_to_path(folder / "ca.pem")
        for name, identity in (("server", host), ("client", "alpha.example")):
            issued = authority.issue_cert(identity)
            issued.cert_chain_pems[0].write_to_path(folder / f"{name}.pem")
            issued.private_key_pem.write_to_path(folder / f"{name}.key")

    def config(self):
        """The documented configuration, with its `tls` block turned on."""
        config, count = re.subn(r"^# (tls \{|  \w+: .*|\})$", r"\1", CONFIG, flags=re.MULTILINE)
        assert count == 6
        return config.replace('_file: "', f'_file: "{self.folder}/')

    def context(self, shows=None):
        context = ssl.create_default_context(cafile=self.folder / "ca.pem")
        if shows is not None:
            context.load_cert_chain(shows.folder / "client.pem", shows.folder / "client.key")
        return context


class Operator:
    """What `nsc` makes: an operator, one account, and .creds files for the account's users."""

    def __init__(self):
        self._own, self._account = _key(nkeys.PREFIX_BYTE_OPERATOR), _key(nkeys.PREFIX_BYTE_ACCOUNT)

    def config(self):
        limits = dict.fromkeys(["subs", "conn", "data", "payload"], -1) | {"wildcards": True}
        account = _jwt(self._own, self._account, type="account", limits=limits)
        return (
            f'operator: "{_jwt(self._own, self._own, type="operator")}"\nresolver: MEMORY\n'
            f'resolver_preload: {{ {self._account.public_key.decode()}: "{account}" }}'
        )

    def write_creds(self, path, domain):
        """Returns the secret in the file."""
        user = _key(nkeys.PREFIX_BYTE_USER)
        rights = {"pub": {"allow": [f"unknot.*.{domain}.*"]}}
        rights |= {"sub": {"allow": [f"unknot.{domain}.*.*"]}}
        jwt = _jwt(self._account, user, type="user", subs=-1, data=-1, payload=-1, **rights)
        seed = user.seed.decode()
        path.write_text(
            f"-----BEGIN NATS USER JWT-----\n{jwt}\n------END NATS USER JWT------\n\n"
            f"-----BEGIN USER NKEY SEED-----\n{seed}\n------END USER NKEY SEED------\n"
        )
        return seed


def _key(kind):
    return nkeys.from_seed(nkeys.encode_seed(os.urandom(32), kind))


def _jwt(issuer, subject, **claims):
    def encode(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    body = {"iss": issuer.public_key.decode(), "sub": subject.public_key.decode(), "iat": 1}
    parts = {"typ": "JWT", "alg": "ed25519-nkey"}, body | {"nats": claims | {"version": 2}}
    signed = b".".join(encode(json.dumps(part).encode()) for part in parts)
    return (signed + b"." + encode(issuer.sign(signed))).decode()
