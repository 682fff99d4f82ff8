"""Run in the peers' environment: writes what transformers makes of each exported folder."""

import json
import sys
from pathlib import Path

import torch
import transformers


def answers(folder, prompt):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(prompt, return_tensors="pt")
    ids = inputs.input_ids[0].tolist()
    messages = [{"role": "user", "content": "sun"}]
    return {
        "class": type(model).__name__,
        "complaints": [str(item) for items in report.values() for item in items],
        "ids": ids,
        "decoded": tokenizer.decode(ids),
        "logits": model(**inputs).logits[0].tolist(),
        "generated": model.generate(**inputs, max_new_tokens=3)[0].tolist(),
        "ends": [tokenizer.eos_token_id, model.generation_config.eos_token_id],
        "chat": tokenizer.chat_template and tokenizer.apply_chat_template(messages, tokenize=False),
    }


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    transformers.logging.disable_progress_bar()
    for path in sorted(Path(sys.argv[1]).glob("*/prompt.json")):
        found = answers(path.with_name("hf"), json.loads(path.read_text()))
        path.with_name("answers.json").write_text(json.dumps(found))
