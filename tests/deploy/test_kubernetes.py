"""The manifests on a real API server and controller manager. No kubelet runs, so the test plays the pods' part."""

import json

import pytest
import trustme

from support.etcd import Etcd
from support.lab import ROOT, eventually
from support.network import need


@pytest.fixture
def kubectl(lab, network):
    need("kube-apiserver", "kube-controller-manager", "kubectl")
    there = {"prefix": network.host("control", "10.77.0.1")}
    etcd, authority = Etcd(lab, 1, **there), trustme.CA()
    authority.cert_pem.write_to_path(lab.folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(lab.folder / "server.pem")
    (lab.folder / "tokens").write_text("secret,admin,1,system:masters\n")
    cluster = {"server": "https://127.0.0.1:6443", "certificate-authority": "ca.pem"}
    config = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "admin", "user": {"token": "secret"}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
        "current-context": "test",
    }
    (lab.folder / "kubeconfig").write_text(json.dumps(config))
    lab.start(
        "kube-apiserver",
        f"--etcd-servers=http://127.0.0.1:{etcd.ports[0]}",
        *("--advertise-address=10.77.0.1", "--service-cluster-ip-range=10.78.0.0/24", "--token-auth-file=tokens"),
        *(
            f"--{flag}-file=server.pem"
            for flag in ("tls-cert", "tls-private-key", "service-account-key", "service-account-signing-key")
        ),
        "--service-account-issuer=test",
        **there,
    )

    def run(*words):
        return lab.start("kubectl", "--kubeconfig=kubeconfig", *words, **there)

    eventually(lambda: run("get", "--raw=/readyz").wait() == 0, "the API server")
    controllers = "--controllers=job,serviceaccount", "--leader-elect=false", "--secure-port=0"
    lab.start("kube-controller-manager", "--kubeconfig=kubeconfig", *controllers, **there)
    eventually(lambda: run("get", "serviceaccount/default").wait() == 0, "the controllers")
    return lambda *words: run(*words).ends().out


@pytest.mark.timeout(240)
def test_each_recipe_makes_its_pods_replaces_a_failed_one_and_completes(kubectl):
    for recipe, trackers in (("kubernetes.yaml", 1), ("kubernetes-standby.yaml", 2)):
        play(kubectl, recipe, trackers)


def play(kubectl, recipe, trackers):
    space = f"--namespace=with-{trackers}"
    kubectl("create", "namespace", f"with-{trackers}")
    kubectl("apply", space, "--validate=strict", "-f", ROOT / "deploy" / recipe)

    def pending(job, count):
        def found():
            selectors = f"--selector=job-name={job}", "--field-selector=status.phase=Pending"
            pods = json.loads(kubectl("get", "pods", space, *selectors, "-ojson"))["items"]
            return len(pods) == count and pods

        return eventually(found, f"{count} pods of {job}")

    def end(pod, phase):
        patch = json.dumps({"status": {"phase": phase}})
        kubectl("patch", "pod", space, pod["metadata"]["name"], "--subresource=status", "--type=merge", "-p", patch)

    servers, workers = pending("train-tracker", trackers), pending("train", 4)
    (service,) = json.loads(kubectl("get", "services", space, "-ojson"))["items"]
    assert all(service["spec"]["selector"].items() <= pod["metadata"]["labels"].items() for pod in servers)
    names = [f"{pod['spec']['hostname']}.{pod['spec']['subdomain']}" for pod in servers if "subdomain" in pod["spec"]]
    for index, pod in enumerate(workers):
        spec, (container,) = pod["spec"], pod["spec"]["containers"]
        variables = {one["name"]: one.get("value") for one in container["env"]}
        assert (spec["hostname"], "JOB_COMPLETION_INDEX" in variables) == (f"train-{index}", True)
        assert variables["TRACKER_ADDRESS"] == (",".join(names) or service["metadata"]["name"])
        assert "/dev/shm" in [mount["mountPath"] for mount in container["volumeMounts"]]
        assert container["imagePullPolicy"] == "IfNotPresent"
        assert (
            int(container["command"][container["command"].index("--grace") + 1]) < spec["terminationGracePeriodSeconds"]
        )

    end(workers[2], "Failed")
    replaced = pending("train", 4)
    assert replaced[2]["spec"]["hostname"] == "train-2"  # So it has the same task id, and gets its ranks back.
    assert replaced[2]["metadata"]["name"] != workers[2]["metadata"]["name"]
    for pod in (*replaced, *servers):
        end(pod, "Succeeded")
    kubectl("wait", space, "--for=condition=Complete", "--timeout=50s", "job/train", "job/train-tracker")
