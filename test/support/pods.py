"""Runs what deploy/ says, without Docker or Kubernetes: bubblewrap confines each container."""

import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import yaml

from support.manual import ROOT

DOCKERFILE, MANIFEST = ROOT / "deploy/Dockerfile", ROOT / "deploy/kubernetes.yaml"
_SYSTEM = ("/bin", "/etc", "/lib", "/lib64", "/sbin", "/sys", "/usr")
_BORROWED = Path(sysconfig.get_path("purelib")).resolve()  # as SGLang's image has them


def instructions(keyword):
    return re.findall(rf"^{keyword} (.*)", DOCKERFILE.read_text().replace("\\\n", ""), re.M)


def resources(kind):
    found = yaml.safe_load_all(MANIFEST.read_text())
    return {each["metadata"]["name"]: each["spec"] for each in found if each["kind"] == kind}


def build_image(folder):
    """An environment with this one's packages, in which the Dockerfile installs the plugin."""
    context, image = folder / "context", folder / "image"
    context.mkdir()
    for name in re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, context / name)
    venv.create(image, symlinks=True)
    [site] = image.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(str(_BORROWED))
    mount, python, *words = shlex.split(instructions("RUN")[0])
    words[words.index(re.search("target=([^,]*)", mount)[1])] = context
    # This environment has the plugin too, and must keep it.
    subprocess.run([image / "bin" / python, *words, "--ignore-installed"], check=True, cwd=folder)
    return image


class Pod:
    """One replica of a StatefulSet, with volumes of its own. `given` replaces variables' values."""

    def __init__(self, spec, image, folder, given, readable=()):
        self._spec, self._image, self._folder = spec["template"]["spec"], image, folder
        self._given, self._readable = given, readable
        claims = [each["metadata"] for each in spec["volumeClaimTemplates"]]
        for volume in self._spec["volumes"] + claims:
            (folder / volume["name"]).mkdir(parents=True)
        [self.container] = self._spec["containers"]

    def initialize(self):
        for container in self._spec["initContainers"]:
            subprocess.run(self.command(container), check=True)

    def command(self, container):
        own = {
            each["name"]: str(self._given.get(each["name"]) or each["value"])
            for each in container["env"]
        }
        env = dict(each.split("=") for line in instructions("ENV") for each in line.split()) | own
        env |= {"PATH": f"{self._image}/bin:/usr/bin:/bin", "OMP_NUM_THREADS": "1"}
        env |= {"GLOO_SOCKET_IFNAME": "lo", "SGLANG_HOST_IP": "127.0.0.1"}
        [user], [directory] = instructions("USER"), instructions("WORKDIR")
        uid, gid = user.split(":")
        words = ["bwrap", "--die-with-parent", "--unshare-user", "--uid", uid, "--gid", gid]
        words += ["--unshare-pid", "--as-pid-1", "--proc", "/proc", "--dev", "/dev", "--clearenv"]
        for mount in container["volumeMounts"]:
            words += ["--bind", self._folder / mount["name"], mount["mountPath"]]
        for path in (*_SYSTEM, sys.base_prefix, _BORROWED, self._image, *self._readable):
            words += ["--ro-bind-try", path, path]
        for name, value in env.items():
            words += ["--setenv", name, value]
        words += ["--remount-ro", "/", "--chdir", directory]
        for word in container["command"] + container.get("args", []):
            words.append(re.sub(r"\$\((\w+)\)", lambda found: own[found[1]], word))
        return list(map(str, words))
