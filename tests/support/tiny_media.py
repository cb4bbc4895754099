"""Tiny random models with an encoder, saved with their processors by transformers, and what it computes for them."""

import copy

import numpy
import soundfile
import torch
from PIL import Image
from tokenizers import Tokenizer, processors

from tiny import SHAPE, randomize, tokenizer_json

RATE = 16_000
SPECIALS = {
    "idefics3": [
        *("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
        *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
    ],
    "llava": ["<image>"],
    "voxtral": ["[AUDIO]", "[BEGIN_AUDIO]", "[INST]", "[/INST]"],
}
PLACEHOLDER = SHAPE["vocab_size"]
TEXT = SHAPE | {"model_type": "llama", "vocab_size": 576}
TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
PICTURES = TOWER | {"image_size": 32, "patch_size": 8}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
CONFIGS = {
    "idefics3": {"model_type": "idefics3", "vision_config": PICTURES, "scale_factor": 2, "pad_token_id": 1},
    "llava": {
        "model_type": "llava",
        "vision_config": PICTURES | {"model_type": "clip_vision_model", "num_hidden_layers": 3},
    },
    "llava-siglip": {
        "model_type": "llava",
        "vision_config": PICTURES | {"model_type": "siglip_vision_model", "image_size": 36},
        "vision_feature_layer": -1,
        "vision_feature_select_strategy": "full",
    },
    "voxtral": {"model_type": "voxtral", "audio_config": TOWER | {"num_mel_bins": 16, "max_source_positions": 50}},
}


def their_processor(kind):
    """Voxtral's needs Mistral's library, so its feature extractor stands alone."""
    import transformers as hf

    tokenizer = Tokenizer.from_str(tokenizer_json())
    tokenizer.add_special_tokens(SPECIALS[CONFIGS[kind]["model_type"]])
    if kind == "llava":
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")
    if kind == "voxtral":
        return hf.WhisperFeatureExtractor(feature_size=16, chunk_length=1), tokenizer
    if kind == "idefics3":
        pictures = hf.Idefics3ImageProcessorPil(size={"longest_edge": 96}, max_image_size={"longest_edge": 32})
        return hf.Idefics3Processor(pictures, tokenizer, image_seq_len=4, chat_template=TEMPLATE), tokenizer
    if kind == "llava":
        pictures = hf.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    else:
        pictures = hf.SiglipImageProcessorPil(size={"height": 36, "width": 36})
    strategy = CONFIGS[kind].get("vision_feature_select_strategy", "default")
    extra = {"vision_feature_select_strategy": strategy, "num_additional_image_tokens": int(kind == "llava")}
    return hf.LlavaProcessor(pictures, tokenizer, patch_size=8, chat_template=TEMPLATE, **extra), tokenizer


def new_model(kind, **changes):
    from transformers import AutoConfig, AutoModelForImageTextToText, VoxtralForConditionalGeneration

    key = "audio_token_id" if kind == "voxtral" else "image_token_id"
    config = AutoConfig.for_model(**copy.deepcopy(CONFIGS[kind] | {"text_config": TEXT, key: PLACEHOLDER} | changes))
    torch.manual_seed(0)
    create = VoxtralForConditionalGeneration if kind == "voxtral" else AutoModelForImageTextToText.from_config
    model, tokenizer = randomize(create(config)).eval().requires_grad_(False), their_processor(kind)[1]
    # The stock runner's binding passes on only whole characters, so the model writes nothing else.
    texts = [tokenizer.decode([token], skip_special_tokens=True) for token in range(TEXT["vocab_size"])]
    model.lm_head.weight[[not (text and text.isascii() and text.isprintable()) for text in texts]] *= 0.01
    return model


def save_tiny_with_encoder(folder, kind):
    (model := new_model(kind)).save_pretrained(folder)
    for part in their_processor(kind)[::-1]:
        part.save_pretrained(folder)
    return model


def noisy_picture(width, height, seed=0):
    return Image.fromarray(numpy.random.RandomState(seed).randint(0, 256, (height, width, 3), numpy.uint8))


def noisy_sound(seconds, seed=0, rate=RATE):
    times = numpy.arange(int(seconds * rate)) / rate
    tone = 0.3 * numpy.sin(2 * numpy.pi * (300 + 200 * seed) * times * (1 + times))
    return (tone + 0.02 * numpy.random.RandomState(seed).randn(len(times))).astype(numpy.float32)


def save_media(folder, kind):
    """Two files. The second sound takes two chunks."""
    if kind == "voxtral":
        for seed, seconds in enumerate((0.6, 1.5)):
            soundfile.write(folder / f"{seed}.wav", noisy_sound(seconds, seed), RATE, "FLOAT")
        return [folder / "0.wav", folder / "1.wav"]
    for seed, size in enumerate([(50, 40), (31, 70)]):
        noisy_picture(*size, seed).save(folder / f"{seed}.png")
    return [folder / "0.png", folder / "1.png"]


def their_answer(model, tokenizer, inputs, count):
    tokens = model.generate(**inputs, max_new_tokens=count, do_sample=False)
    return tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :].tolist())


def their_features(extractor, samples):
    """As Voxtral's processor calls it."""
    options = {"padding": True, "truncation": False, "pad_to_multiple_of": extractor.n_samples}
    features = extractor(samples, sampling_rate=RATE, return_tensors="pt", **options).input_features[0]
    return torch.stack(features.split(extractor.nb_max_frames, 1))


def their_inputs(kind, turns, files, **options):
    """`turns` alternate between the user and the model. Each is a list of texts, with a file between every two."""
    processor, tokenizer = their_processor(kind)
    if kind == "voxtral":
        features = [their_features(processor, soundfile.read(file, dtype="float32")[0]) for file in files]
        runs = iter("[BEGIN_AUDIO]" + "[AUDIO]" * 25 * len(chunks) for chunks in features)
        said = [first + "".join(next(runs) + text for text in rest) for first, *rest in turns]
        text = "<s>" + "".join(f"{each}</s>" if n % 2 else f"[INST]{each}[/INST]" for n, each in enumerate(said))
        return {"input_ids": torch.tensor([tokenizer.encode(text)]), "input_features": torch.cat(features)}
    messages = [
        {
            "role": ("user", "assistant")[number % 2],
            "content": [part for text in texts for part in ({"type": "image"}, {"type": "text", "text": text})][1:],
        }
        for number, texts in enumerate(turns)
    ]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    options = {"do_image_splitting": False} | options if kind == "idefics3" else {}
    return processor(text=text, images=[[Image.open(file) for file in files]], return_tensors="pt", **options)
