"""An Atropos environment with pictures: python examples/counting_environment.py --url http://127.0.0.1:8000

Each question is about a drawn scene. A guesser stands in for the model, so it needs no inference server.
It needs `atroposlib`, a running `rollstore serve`, and a trainer that has registered and asked for a batch.
"""

import argparse
import asyncio
import base64
import io
import random

from atroposlib.envs.base import APIServerConfig, BaseEnv, BaseEnvConfig
from PIL import Image, ImageDraw

QUESTION = "How many red circles are there?"


def draw_scene(rng: random.Random) -> tuple[str, int]:
    image = Image.new("RGB", (160, 120), "white")
    pen, count = ImageDraw.Draw(image), rng.randint(1, 5)
    for number, cell in enumerate(rng.sample(range(12), count + rng.randint(1, 4))):
        x, y = cell % 4 * 40 + rng.randint(2, 10), cell // 4 * 40 + rng.randint(2, 10)
        shape, colour = (pen.ellipse, "crimson") if number < count else (pen.rectangle, "steelblue")
        shape((x, y, x + 26, y + 26), fill=colour)
    image.save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode(), count


class CountingEnv(BaseEnv):
    async def setup(self) -> None:
        self.rng, self.scenes = random.Random(0), 0

    async def get_next_item(self) -> tuple[int, str, int]:
        self.scenes += 1
        return self.scenes, *draw_scene(self.rng)

    async def collect_trajectories(self, item: tuple[int, str, int]) -> tuple[dict, list]:
        scene, picture, count = item
        guesses = [max(count + self.rng.choice([-1, 0, 0, 1]), 0) for _ in range(self.config.group_size)]
        prompt, answers = self.tokenizer.encode(QUESTION), [f"I count {guess}." for guess in guesses]
        return {
            "tokens": [prompt + self.tokenizer.encode(answer) for answer in answers],
            "masks": [[-100] * len(prompt) + self.tokenizer.encode(answer) for answer in answers],
            "scores": [1.0 if guess == count else -1.0 for guess in guesses],
            "images": [picture] * len(guesses),
            "messages": [
                [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": answer}] for answer in answers
            ],
            "policy_version": self.curr_step,
            "scene": scene,
        }, []

    async def _send_scored_data_to_api(self, scored_data: dict) -> None:
        await super()._send_scored_data_to_api(scored_data)
        print(f"acknowledged scene {scored_data['scene']}", flush=True)

    async def evaluate(self, *args: object, **kwargs: object) -> None:
        """The guesser does not learn, so there is nothing to evaluate."""


parser = argparse.ArgumentParser()
parser.add_argument("--url", default="http://127.0.0.1:8000")
parser.add_argument("--tokenizer", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=100)
arguments = parser.parse_args()
config = BaseEnvConfig(
    group_size=8,
    max_num_workers=4,
    total_steps=arguments.steps,
    tokenizer_name=arguments.tokenizer,
    rollout_server_url=arguments.url,
    use_wandb=False,
    wandb_name="counting",
    ensure_scores_are_not_same=False,  # or Atropos drops such groups before they reach the server
)
unused = APIServerConfig(model_name="none", base_url=f"{arguments.url}/no-model", api_key="none", health_check=False)
asyncio.run(CountingEnv(config, [unused], slurm=False).env_manager())
