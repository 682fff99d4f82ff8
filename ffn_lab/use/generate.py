"""Continues prompts with a language model."""

from collections.abc import Sequence

import numpy as np
from scipy.special import softmax

from ffn_lab.config import Config
from ffn_lab.errors import InputError
from ffn_lab.models.decoding import Decoder
from ffn_lab.runs.trained import Origin, load
from ffn_lab.store.answers import Continued, Predictions
from ffn_lab.training import cluster


def generate(
    origin: Origin, config: Config, prompts: Sequence[str], length: int, temperature: float
) -> Predictions:
    cluster.start(config.runtime)
    trained = load(origin, config)
    tokenizer = trained.tokenizer
    assert tokenizer, "only a model of text gets here"
    encoded = [tokenizer.encode_prompt(prompt) for prompt in prompts]
    if not (all(prompts) and all(encoded)):
        raise InputError("A prompt is empty. Give at least one character.")
    decoder = Decoder(trained.core, config.model)
    random, results = np.random.default_rng(config.seed), []
    for prompt, ids in zip(prompts, encoded, strict=True):
        for _ in range(length):
            logits = decoder.logits(ids).astype(np.float64)
            chosen = (
                random.choice(len(logits), p=softmax(logits / temperature))
                if temperature
                else logits.argmax()
            )
            ids.append(int(chosen))
        # Decoded alone, the new tokens would lose their first space under some tokenizers.
        continuation = tokenizer.decode(ids)[len(tokenizer.decode(ids[:-length])) :]
        results.append(Continued(prompt=prompt, continuation=continuation))
    return Predictions(predictions=results)
