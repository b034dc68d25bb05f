"""For the tests: prints the most bytes that a device holds while llama.py loads its model. It takes the same flags."""

import collections
import sys
from pathlib import Path
from types import FrameType

import jax

import jaxdist as jd

import llama

WATCHED = str(Path(llama.__file__).parent), str(Path(jd.__file__).parent)


def bytes_on_fullest_device() -> int:
    # Arrays may share a buffer, so each is counted by its address.
    buffers = collections.defaultdict(dict)
    for array in jax.live_arrays():
        if not jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
            for shard in array.addressable_shards:
                buffers[shard.device][shard.data.unsafe_buffer_pointer()] = shard.data.nbytes
    return max((sum(sizes.values()) for sizes in buffers.values()), default=0)


def main() -> None:
    args, peak = llama.parse(), 0
    args.steps = 0
    jd.simulate_devices(args.devices)

    def measure(frame: FrameType, event: str, _: object) -> None:
        """Runs whenever a function of the example or of the library returns, while its locals are still alive."""
        nonlocal peak
        if event == "return" and frame.f_code.co_filename.startswith(WATCHED):
            peak = max(peak, bytes_on_fullest_device())

    sys.setprofile(measure)
    llama.main(args)
    sys.setprofile(None)
    print(f"peak {peak}")


if __name__ == "__main__":
    main()
