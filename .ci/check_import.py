"""Checks that `import jxent` changes no JAX setting and starts no backend, and that it is typed."""

import importlib.resources
import os
import socket

import jax

settings, environment = dict(jax.config.values), dict(os.environ)
jxent = importlib.import_module("jxent")
# A dependency may define flags of its own, so only those that existed are compared.
changed = [name for name, value in settings.items() if jax.config.values[name] != value]
assert not changed, changed
assert dict(os.environ) == environment
assert (importlib.resources.files(jxent) / "py.typed").is_file()

with socket.socket() as probe:
    probe.bind(("127.0.0.1", 0))
    address = f"127.0.0.1:{probe.getsockname()[1]}"
# This raises an error if a backend has started.
jax.distributed.initialize(
    address,
    num_processes=1,
    process_id=0,
    cluster_detection_method="deactivate",
    coordinator_bind_address=address,
    initialization_timeout=60,
)
assert jxent.top_k_accuracy([[0.0, 1.0]], [1]) == 1
jax.distributed.shutdown()
print("jax.distributed.initialize works after `import jxent`.")
