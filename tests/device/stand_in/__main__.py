import shlex
import sys
import tempfile

from tests.device import stand_in

if not stand_in.CAN_BE_BUILT:
    sys.exit(f"{sys.executable} needs a CUDA 13 build of torch, and the package nvidia-cuda-crt.")
for name, value in (stand_in.variables() | {"STAND_IN_FOLDER": tempfile.mkdtemp(prefix="stand-in-")}).items():
    print(f"export {name}={shlex.quote(value)}")
