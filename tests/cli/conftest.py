import sys

import pytest
from harness import BIN


@pytest.fixture
def project(here):
    """`here`, with an environment `env` of the project's own, which has the launchers' programs and lacks launch."""
    here.spawn(sys.executable, "-m", "venv", "--without-pip", "env").ends()
    modules = {
        "torchrun": "torch.distributed.run", "deepspeed": "deepspeed.launcher.runner",
        "ds": "deepspeed.launcher.runner", "accelerate": "accelerate.commands.accelerate_cli",
        "accelerate-launch": "accelerate.commands.launch",
    }  # fmt: skip
    for name, module in modules.items():
        text = f"import sys\nfrom {module} import main\nif __name__ == '__main__':\n    sys.exit(main())\n"
        here.write(f"env/bin/{name}", f"#!{here / 'env/bin/python'}\n{text}", executable=True)
    assert not (here / "env/bin/launch").exists() and (BIN / "launch").exists()
    return here
