"""Tiny checkpoints that transformers writes, and the engine in float32, where it must agree with them closely."""

import json
from functools import cached_property

import torch
from safetensors.torch import load_file, save_file

from moebench.backends.base import Layer
from moebench.engine.architecture import architecture_of
from moebench.engine.decoder import capacity_for
from moebench.engine.load import Options, assemble
from moebench.engine.model import Parts
from moebench.engine.ops import Ops
from moebench.engine.scheduler import Request, Scheduler
from moebench.engine.weights import Stored
from moebench.formats.facts import format_named
from moebench.serving import weightless

HIDDEN, VOCABULARY, CONTEXT = 32, 10, 48
SIZES = {"hidden_size": HIDDEN, "vocab_size": VOCABULARY, "num_hidden_layers": 2, "intermediate_size": 48}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256, "rope_theta": 100.0}
SIZES |= {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None, "num_experts_per_tok": 2}
QWEN = {"model_type": "qwen3_moe", "num_experts": 6, "moe_intermediate_size": 16, "head_dim": 16}
GRANITE = {"attention_multiplier": 0.2, "embedding_multiplier": 3.0, "residual_multiplier": 0.6, "logits_scaling": 2.0}
CONFIGS = {
    "qwen3_moe": QWEN | {"norm_topk_prob": True},
    "qwen3_moe with a dense layer": QWEN | {"norm_topk_prob": False, "mlp_only_layers": [0]},
    "qwen3_moe with GELU": QWEN | {"hidden_act": "gelu_pytorch_tanh", "mlp_only_layers": [0]},
    "mixtral": {"model_type": "mixtral", "num_local_experts": 4},
    "olmoe": {"model_type": "olmoe", "num_experts": 6, "clip_qkv": 1.5},
    "granitemoe": {"model_type": "granitemoe", "num_local_experts": 6, "tie_word_embeddings": True} | GRANITE,
    "llama": {"model_type": "llama"},
    "qwen3": {"model_type": "qwen3", "head_dim": 16},
}
EAGLE_TAPS, EAGLE_TOKENS = [0, 1], torch.arange(1, VOCABULARY, 2)
PROMPTS = [[3, 9, 4, 7, 3, 9], [5], [7, 2, 2, 1, 0, 6, 3, 7, 2, 9, 8]]


class Exact(Layer):
    def __init__(self, experts, architecture):
        self.w1, self.w2, self.activate = experts.w1.dequantize(), experts.w2.dequantize(), experts.activate

    def __call__(self, x, weights, ids):
        inner = self.activate((self.w1[ids] @ x[:, None, :, None].float())[..., 0])
        return ((self.w2[ids] @ inner[..., None])[..., 0] * weights[..., None]).sum(1)


def parts_of(folder, ops=None, batch=2, families=()):
    architecture = architecture_of(json.loads((folder / "config.json").read_text()), *families)
    weights = Stored(folder, format_named("bf16"), torch.float32, "cpu")
    return Parts(architecture, weights, ops or Ops(), Exact, None, batch, capacity_for(CONTEXT, 3))


def exact_decoder(folder, ops=None, batch=2, **options):
    return assemble(Options(folder, **options), parts_of(folder, ops, batch), CONTEXT)


def answered(decoder, temperature=0.0, prompts=PROMPTS, tokens=12):
    """Replies differ in length, so that requests leave and join while others go on."""
    requests = [Request(prompt, tokens - 3 * index, temperature, index) for index, prompt in enumerate(prompts)]
    Scheduler(decoder).complete(*requests)
    return requests


def randomized(module, seed):
    """Norms too, so that a misplaced one shows. The values are exact in bfloat16."""
    generator = torch.Generator().manual_seed(seed)
    for weight in module.parameters():
        values = torch.randn(weight.shape, generator=generator)
        weight.data = (
            (1 + values / 3 if weight.ndim == 1 else values * 1.5 / weight.shape[-1] ** 0.5).bfloat16().float()
        )
    return module.eval()


def made_by_transformers(config, folder, seed=0):
    from transformers import AutoConfig, AutoModelForCausalLM  # slow, and the processes that run kernels do without

    model = randomized(AutoModelForCausalLM.from_config(AutoConfig.for_model(**SIZES | config)), seed)
    model.save_pretrained(folder, state_dict={name: tensor.bfloat16() for name, tensor in _untied(model).items()})
    words = weightless.files_for(SIZES)
    weightless.write_files({name: words[name] for name in ("tokenizer.json", "tokenizer_config.json")}, folder)
    return model


def _untied(model):
    tied = model.config.tie_word_embeddings
    return {name: tensor for name, tensor in model.state_dict().items() if not (tied and name == "lm_head.weight")}


class Zoo:
    """Each model's folder, with what transformers makes of it. Heads come with a drafter that keeps no cache."""

    def __init__(self, root):
        self._root, self._made = root, {}

    def __getitem__(self, name):
        if name not in self._made:
            self._made[name] = self._root / name, made_by_transformers(CONFIGS[name], self._root / name)
        return self._made[name]

    def speculation(self, method):
        """The options with which `qwen3_moe` speculates."""
        folders = {"eagle3": lambda: self.eagle3()[0], "mtp": lambda: self.mtp[0], "draft": lambda: self["qwen3"][0]}
        return {"speculate": method, "draft_model": folders[method]() if method in folders else None}

    @cached_property
    def mtp(self):
        folder, target = self._root / "mtp", self["qwen3_moe"][1]
        body = made_by_transformers(CONFIGS["qwen3_moe"] | {"num_hidden_layers": 1}, folder, seed=1).model
        norms = {f"pre_fc_norm_{name}": torch.nn.RMSNorm(HIDDEN, 1e-6) for name in ("embedding", "hidden")}
        own = randomized(torch.nn.ModuleDict(norms | {"fc": torch.nn.Linear(2 * HIDDEN, HIDDEN, bias=False)}), 2)
        tensors = load_file(folder / "model.safetensors") | own.state_dict()
        save_file(
            {f"mtp.{name.removeprefix('model.')}": t for name, t in tensors.items()}, folder / "model.safetensors"
        )

        def draft(text, count):
            states = target.model(torch.tensor([text[:-1]])).last_hidden_state
            for _ in range(count):
                tokens = own.pre_fc_norm_embedding(target.model.embed_tokens(torch.tensor([text[1:]])))
                joined = own.fc(torch.cat([tokens, own.pre_fc_norm_hidden(states)], 2))
                last = body(inputs_embeds=joined).last_hidden_state[:, -1:]
                text, states = [*text, int(target.lm_head(last).argmax())], torch.cat([states, last], 1)
            return text[-count:]

        return folder, draft

    def eagle3(self, speculators=False):
        """As SpecForge lays it out, or as speculators does, where the residual is taken after the norm."""
        folder, target = self._root / f"eagle3-{speculators}", self["qwen3_moe"][1]
        body = made_by_transformers(CONFIGS["llama"] | {"num_hidden_layers": 1}, folder).model
        layer, config = body.layers[0], json.loads((folder / "config.json").read_text())
        for name in ("q_proj", "k_proj", "v_proj"):
            setattr(
                layer.self_attn, name, torch.nn.Linear(2 * HIDDEN, len(getattr(layer.self_attn, name).weight), False)
            )
        layer.hidden_norm = torch.nn.RMSNorm(HIDDEN, 1e-6)
        own = torch.nn.ModuleDict({"layers": body.layers} if speculators else {"midlayer": layer})
        own.update({"norm": body.norm, "fc": torch.nn.Linear(len(EAGLE_TAPS) * HIDDEN, HIDDEN, bias=False)})
        own.update({"lm_head": torch.nn.Linear(HIDDEN, len(EAGLE_TOKENS), bias=False)})
        own.update({"embed_tokens": body.embed_tokens} if speculators else {})
        offsets = EAGLE_TOKENS - torch.arange(len(EAGLE_TOKENS))
        save_file(randomized(own, 3).state_dict() | {"d2t": offsets}, folder / "model.safetensors")
        taps = {"eagle_aux_hidden_state_layer_ids": EAGLE_TAPS}
        config = {"transformer_layer_config": config} | taps if speculators else config | {"eagle_config": taps}
        (folder / "config.json").write_text(json.dumps(config | {"draft_vocab_size": len(EAGLE_TOKENS)}))
        embed = (body if speculators else target.model).embed_tokens

        def draft(text, count):
            entering = target(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
            states = own.fc(torch.cat([entering[tap] for tap in EAGLE_TAPS], 2))
            for _ in range(count):
                normed = layer.hidden_norm(states)
                joined = torch.cat([layer.input_layernorm(embed(torch.tensor([text[1:]]))), normed], 2)
                turns = body.rotary_emb(states, torch.arange(len(text) - 1)[None])
                x = (normed if speculators else states) + layer.self_attn(joined, turns, None)[0]
                last = (x + layer.mlp(layer.post_attention_layernorm(x)))[:, -1:]
                text = [*text, int(EAGLE_TOKENS[own.lm_head(own.norm(last)).argmax()])]
                states = torch.cat([states, last], 1)
            return text[-count:]

        return folder, draft
