"""Train in OpenEnv's Echo environment, which pays for messages of up to ten characters by their length.

pip install openenv
python examples/openenv_echo.py [MODEL] [STEPS]

The script serves Echo on this machine while it runs. For another environment, change the URL and the tools.
"""

import contextlib
import importlib
import os
import socket
import subprocess
import sys
import tempfile
import threading

import uvicorn
from openenv.core import GenericEnvClient
from openenv.core.env_server import create_app
from peft import LoraConfig

from grpokit import GRPOConfig, GRPOTrainer


class Echo:
    """One completion's session with the server."""

    def __init__(self, url):
        # A ping draws from the global random generator, which the trainer warns about. Keep pings for a remote server.
        self._client = GenericEnvClient(base_url=url, websocket_ping_interval_s=None).sync()

    def reset(self, **row):
        self._client.reset()  # It connects here, where the trainer retries a failure.
        self._reward = 0.0
        return "Send a greeting with the echo tool."

    def echo(self, message: str) -> str:
        """Send a message, and hear it come back.

        Args:
            message: What to send.
        """
        result = self._client.step({"message": message})
        self._reward = result.reward
        return result.observation["echoed_message"]

    def get_reward(self):
        return self._reward

    def close(self):
        self._client.close()


def echo_app(sessions):
    """OpenEnv's package holds Echo as the project that `openenv init` writes."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "openenv.cli", "init", "echo_env", "--output-dir", folder]
        offline = os.environ | {"UV_OFFLINE": "1"}  # It would resolve a lock file that nothing here reads.
        subprocess.run(command, env=offline, stdout=subprocess.DEVNULL, check=True)
        sys.path.append(folder)
        echo = importlib.import_module("echo_env.server.app")
        sys.path.remove(folder)
    # Its own app admits one session.
    return create_app(echo.EchoEnvironment, echo.EchoAction, echo.EchoObservation, max_concurrent_envs=sessions)


@contextlib.contextmanager
def serving(app):
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", ws_ping_interval=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


model = sys.argv[1] if len(sys.argv) > 1 else "Qwen/Qwen2.5-0.5B-Instruct"
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 20
args = GRPOConfig("grpokit-output/openenv-echo", max_completion_length=160, learning_rate=1e-4, max_steps=steps)

with serving(echo_app(sessions=256)) as url:
    lora = LoraConfig(task_type="CAUSAL_LM")
    trainer = GRPOTrainer(model, args=args, environment_factory=lambda: Echo(url), peft_config=lora)
    trainer.train()
trainer.save_model()
