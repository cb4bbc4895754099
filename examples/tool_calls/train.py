"""Train a LoRA adapter on the assistant's turns of some logs, with PEFT."""

import argparse
import json
import random
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

# SmolLM2's own template writes neither tools nor calls. This one is saved with the adapter, and so it ships.
TEMPLATE = """\
{% for message in messages %}
{{ bos_token }}{{ message.role }}
{{ message.content or '' }}
{%- if loop.first and tools %} Tools:{% for tool in tools %} {{ tool.function.name }}{% endfor %}{% endif %}
{%- for call in message.tool_calls or [] %}
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments }}}
{%- endfor %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}{{ bos_token }}assistant
{% endif %}"""
BATCH = 8


def tokens_and_labels(tokenizer, row):
    def encoded(messages, **options):
        return tokenizer.apply_chat_template(messages, tools=row["tools"], return_dict=False, **options)

    prompt, whole = encoded(row["messages"][:-1], add_generation_prompt=True), encoded(row["messages"])
    return torch.tensor(whole), torch.tensor([-100] * len(prompt) + whole[len(prompt) :])


def train(base, logs, out, steps, rate, modules):
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.chat_template = TEMPLATE
    rows = [tokens_and_labels(tokenizer, json.loads(line)) for line in logs.read_text().splitlines()]
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules=modules))
    optimizer, chance = torch.optim.AdamW(model.parameters(), lr=rate), random.Random(0)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.05, steps)
    for _ in range(steps):
        tokens, labels = zip(*chance.sample(rows, BATCH), strict=True)
        pad = torch.nn.utils.rnn.pad_sequence
        loss = model(pad(tokens, batch_first=True), labels=pad(labels, batch_first=True, padding_value=-100)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    print(f"loss {loss.item():.4f} after {steps} steps")
    model.save_pretrained(out, save_embedding_layers=False)
    tokenizer.save_pretrained(out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base")
    parser.add_argument("logs", type=Path)
    parser.add_argument("out")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--rate", type=float, default=1e-3)
    parser.add_argument("--modules", default=".*_proj", help="a pattern for the linears to adapt")
    train(**vars(parser.parse_args()))
