"""What an RL trainer does to a server, through SGLang's own routes."""

import base64
import contextlib
import pickle
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import httpx
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from support import eagle

HARDWARE = {"TEST_RL_HARDWARE": "1"}


def tensors_of(model):
    return load_file(model.folder / "model.safetensors")


class Trainer:
    """Each update gives the server's reply, whether it is a success or a refusal."""

    def __init__(self, server, ranks=1):
        self.server, self._ranks = server, ranks

    def post(self, route, **body):
        try:
            return eagle.post(self.server, route, **body)
        except httpx.HTTPStatusError as refusal:
            return refusal.response.json()

    def checksums(self, selector):
        reply = eagle.post(self.server, "weights_checker", action="checksum", selector=selector)
        return [rank["checksums"] for rank in reply["ranks"]]

    @contextlib.contextmanager
    def session(self, **options):
        eagle.post(self.server, "begin_weight_update", **options)
        yield
        eagle.post(self.server, "end_weight_update")

    def by_disk(self, model, **options):
        return self.post("update_weights_from_disk", model_path=str(model.folder), **options)

    def by_ipc(self, model):
        handles = {"GPU-0": str(model.folder / "model.safetensors")}
        return self.post("update_weights_from_ipc", zmq_handles=handles)

    def by_tensor(self, tensors, **options):
        return self._send(list(tensors.items()), **options)

    def by_bucket(self, tensors, **options):
        parts, metadata, start = [], [], 0
        for name, tensor in tensors.items():
            parts.append(tensor.flatten().view(torch.uint8))
            place = {"start_idx": start, "end_idx": start + tensor.nbytes, "numel": tensor.nbytes}
            metadata.append(
                SimpleNamespace(name=name, shape=tensor.shape, dtype=tensor.dtype, **place)
            )
            start += tensor.nbytes
        bucket = {"flattened_tensor": torch.cat(parts), "metadata": metadata}
        return self._send(bucket, load_format="flattened_bucket", **options)

    def by_group(self, tensors, **options):
        described = {
            "names": list(tensors),
            "dtypes": [str(each.dtype).removeprefix("torch.") for each in tensors.values()],
            "shapes": [list(each.shape) for each in tensors.values()],
        }
        with ThreadPoolExecutor(1) as pool, self._group(pool) as group, self.session():
            route = "update_weights_from_distributed"
            reply = pool.submit(self.post, route, **described, **options)
            for tensor in tensors.values():
                group.broadcast(tensor, 0).wait()
            return reply.result()

    def release_and_resume(self):
        eagle.post(self.server, "release_memory_occupation")
        eagle.post(self.server, "resume_memory_occupation")

    def _send(self, contents, **options):
        options["serialized_named_tensors"] = [
            base64.b64encode(pickle.dumps(contents)).decode()
        ] * self._ranks
        with self.session():
            return self.post("update_weights_from_tensor", **options)

    @contextlib.contextmanager
    def _group(self, pool):
        """Rank 0 of a gloo group, under the store keys that the server's torch looks for."""
        size, name, timeout = 1 + self._ranks, "weight_update_group", timedelta(seconds=60)
        store = dist.TCPStore("127.0.0.1", 0, size, True, timeout, wait_for_workers=False)
        place = {"master_address": "127.0.0.1", "master_port": store.port, "rank_offset": 1}
        joined = pool.submit(
            self.post, "init_weights_update_group", **place, world_size=size, backend="gloo"
        )
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._timeout = timeout
        group = dist.ProcessGroupGloo(
            dist.PrefixStore(f"{name}/{name}//cpu/", store), 0, size, options
        )
        assert joined.result()["success"]
        yield group
        eagle.post(self.server, "destroy_weights_update_group")
