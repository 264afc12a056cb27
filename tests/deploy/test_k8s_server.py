"""Both overlays and the Secrets against a real API server. No container runs."""

import copy
import json
import secrets
import subprocess
from contextlib import ExitStack

import pytest

from tests.deploy.manifests import (
    OVERLAYS,
    ROOT,
    STAGES,
    free_ports,
    overlay,
    pod_of,
    running,
    tool,
    wait_until,
)

pytestmark = pytest.mark.external

# Without the last flag, a Pod Security violation in a Deployment is only a warning.
STRICTLY = ("apply", "--validate=strict", "--warnings-as-errors")


class Kubectl:
    """Never reads the user's kubeconfig, so it cannot reach their cluster."""

    def __init__(self, folder, port, token):
        server = f"https://127.0.0.1:{port}"
        authority = str(folder / "certificates/apiserver.crt")
        config = {
            "clusters": [
                {"name": "c", "cluster": {"server": server, "certificate-authority": authority}}
            ],
            "users": [{"name": "u", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "c", "user": "u"}}],
            "current-context": "test",
        }
        (folder / "kubeconfig").write_text(json.dumps(config))
        self.command = [
            tool("kubectl"),
            f"--kubeconfig={folder / 'kubeconfig'}",
            f"--server={server}",
            f"--cache-dir={folder / 'cache'}",
        ]

    def __call__(self, *arguments, given=None):
        text = given and json.dumps(given)
        return subprocess.run(
            [*self.command, *arguments], input=text, capture_output=True, text=True
        )

    def must(self, *arguments, given=None):
        result = self(*arguments, given=given)
        assert result.returncode == 0, result.stderr
        return result.stdout


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    client_port, peer_port, port = free_ports(3)
    store, token = f"http://127.0.0.1:{client_port}", secrets.token_hex()
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", folder / "key"], check=True, capture_output=True)
    etcd = [
        tool("etcd"),
        "--data-dir=etcd",
        f"--listen-client-urls={store}",
        f"--advertise-client-urls={store}",
        f"--listen-peer-urls=http://127.0.0.1:{peer_port}",
    ]
    api_server = [
        tool("kube-apiserver"),
        f"--etcd-servers={store}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        f"--secure-port={port}",
        "--cert-dir=certificates",
        "--token-auth-file=tokens",
        "--service-account-issuer=https://127.0.0.1",
        "--service-account-key-file=key",
        "--service-account-signing-key-file=key",
        "--service-cluster-ip-range=10.0.0.0/24",
        "--endpoint-reconciler-type=none",
        "--disable-admission-plugins=ServiceAccount",  # No controller is there to make accounts.
    ]
    kubectl, log = Kubectl(folder, port, token), folder / "api-server.log"
    with ExitStack() as stack:
        stack.enter_context(running(etcd, folder / "etcd.log", cwd=folder))
        process = stack.enter_context(running(api_server, log, cwd=folder))
        wait_until(lambda: kubectl("get", "--raw", "/readyz").returncode == 0, process, log)
        kubectl.must(*STRICTLY, "-f", ROOT / "deploy/k8s/base/namespace.yaml")
        yield kubectl
        process.kill()


@pytest.mark.parametrize("name", OVERLAYS)
def test_the_overlay_is_applied_and_its_pods_are_admitted(kubectl, name):
    applied = kubectl.must(*STRICTLY, "-k", ROOT / "deploy/k8s/overlays" / name)
    assert len(applied.splitlines()) == len(overlay(name))
    for stage in STAGES:
        template = pod_of(overlay(name), stage)
        metadata = template["metadata"] | {"name": stage, "namespace": "swath"}
        pod = template | {"apiVersion": "v1", "kind": "Pod", "metadata": metadata}
        kubectl.must(*STRICTLY, "--dry-run=server", "-f", "-", given=pod)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [({"hostPID": True}, "violate PodSecurity"), ({"hostPidd": True}, "unknown field")],
)
def test_the_server_would_refuse_a_mistake(kubectl, change, complaint):
    deployment = copy.deepcopy(overlay("cpu")["Deployment", "swath-infer"])
    deployment["metadata"]["name"] = "mistaken"
    deployment["spec"]["template"]["spec"] |= change
    result = kubectl(*STRICTLY, "--dry-run=server", "-f", "-", given=deployment)
    assert result.returncode and complaint in result.stderr


def test_the_secrets_target_renews_certificates_and_keeps_the_token(kubectl, tmp_path):
    def make():
        settings = [f"KUBECTL={' '.join(kubectl.command)}", f"SECRETS_DIR={tmp_path / 'keys'}"]
        command = ["make", "-f", "deploy/deploy.mk", "k8s-secrets", *settings]
        subprocess.run(command, cwd=ROOT, check=True)
        items = json.loads(kubectl.must("get", "secrets", "-n", "swath", "-o", "json"))["items"]
        return {item["metadata"]["name"]: item["data"] for item in items}

    first, second = make(), make()
    assert first["swath-token"] == second["swath-token"]
    for name in ("swath-gateway-tls", "swath-stage-tls"):
        assert first[name]["ca.crt"] == second[name]["ca.crt"]
        assert first[name]["tls.key"] != second[name]["tls.key"]
        assert "ca.key" not in second[name]
    assert not any(path.stat().st_mode & 0o077 for path in (tmp_path / "keys").iterdir())
