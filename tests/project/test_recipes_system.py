"""deploy/: each container's command runs with its environment, on a host of its own."""

import json
import re
import shutil

import pytest
import yaml

from support.lab import ROOT, eventually

kubernetes_validate = pytest.importorskip("kubernetes_validate")
DEPLOY = ROOT / "deploy"


class Cluster:
    def __init__(self, lab, network):
        self._lab, self._network, self._hosts = lab, network, {}
        self.names = lab.folder / "hosts"
        self.names.write_text("127.0.0.1 localhost\n")

    def host(self, name, *aliases):
        if name not in self._hosts:
            address = f"10.77.0.{len(self._hosts) + 1}"
            with self.names.open("a") as file:
                print(address, name, *aliases, file=file)
            self._hosts[name] = self._network.host(name, address, hosts_file=self.names)
        return self._hosts[name]

    def start(self, host, command, variables):
        (home := self._lab.folder / host[-2].split()[-4]).mkdir(exist_ok=True)  # Containers share no token file.
        return self._lab.start(*command, prefix=host, env={**variables, "HOME": home})


@pytest.fixture
def cluster(lab, network):
    return Cluster(lab, network)


def test_compose_also_works_a_second_time(cluster):
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    tracker, worker = services["tracker"], services["worker"]
    command = [word.replace("/examples", f"{ROOT}/examples") for word in worker["entrypoint"] + worker["command"]]
    assert all(service["environment"]["TRACKER_TOKEN"].startswith("${TRACKER_TOKEN:?") for service in services.values())
    for _ in range(2):
        secret = {"TRACKER_TOKEN": "s3cret"}
        server = cluster.start(
            cluster.host("tracker"), ["tracker", *tracker["command"]], tracker["environment"] | secret
        )
        check = json.loads(re.search(r"HEALTHCHECK .* CMD (.*)", (ROOT / "Dockerfile").read_text())[1])
        server.expect("listening")
        assert "; encrypted" in cluster.start(cluster.host("tracker"), check, secret).ends().out
        workers = [
            cluster.start(cluster.host(f"w{n}"), command, worker["environment"] | secret)
            for n in range(worker["deploy"]["replicas"])
        ]
        assert [one.wait() for one in workers] == [0] * 4
        assert len(server.ends().messages) == 4


@pytest.mark.parametrize("recipe", ["kubernetes.yaml", "kubernetes-standby.yaml"])
def test_kubernetes(lab, cluster, recipe):
    secret, service, trackers, workers = documents = list(yaml.safe_load_all((DEPLOY / recipe).read_text()))
    for document in documents:
        kubernetes_validate.validate(document, "1.30", strict=True)
    assert service["spec"]["selector"] == trackers["spec"]["template"]["metadata"]["labels"]
    assert "placeholder" in lab.tracker("serve", "-n", 1, env=secret["stringData"]).ends(2).err
    shutil.copy(ROOT / "examples/hello.py", lab.folder / "train.py")
    etcd = cluster.host("etcd")
    if "standby" in recipe:
        urls = "--listen-client-urls=http://0.0.0.0:2379", "--advertise-client-urls=http://etcd:2379"
        lab.start("etcd", *urls, prefix=etcd).expect("serving (insecure )?client")

    def start(job, service_name=""):
        name, pod = job["metadata"]["name"], job["spec"]["template"]["spec"]
        (container,) = pod["containers"]
        assert container["envFrom"] == [{"secretRef": secret["metadata"]}]
        variables = {one["name"]: one["value"] for one in container.get("env", [])} | {"TRACKER_TOKEN": "s3cret"}
        for index in range(job["spec"].get("completions", 1)):
            host = cluster.host(f"{name}-{index}", service_name, f"{name}-{index}.{pod.get('subdomain')}")
            injected = {
                "JOB_COMPLETION_INDEX": index,
                "KUBERNETES_SERVICE_HOST": "unused",
                "HOSTNAME": f"{name}-{index}",
            }
            yield (
                host,
                cluster.start(host, container.get("command") or ["tracker", *container["args"]], variables | injected),
            )

    servers = list(start(trackers, service["metadata"]["name"]))
    container = trackers["spec"]["template"]["spec"]["containers"][0]
    ready, live = container["readinessProbe"]["httpGet"], container["livenessProbe"]["httpGet"]
    probe = f"""
        import http.client
        for one in {[ready, live]}:
            (web := http.client.HTTPConnection("127.0.0.1", one["port"])).request("GET", one["path"])
            assert web.getresponse().status == 200
        """
    for host, _ in servers:
        eventually(lambda host=host: lab.python(probe, prefix=host).wait() == 0)
    assert [process.wait() for _, process in list(start(workers)) + servers] == [0] * (4 + len(servers))
    assert any("[rank 7 train-3] ack:7" in process.out for _, process in servers)
