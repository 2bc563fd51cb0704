"""A program that knows nothing of warptune. It writes all that it computes to a file."""

import multiprocessing
import sys

import torch
import transformers
from torch import nn

SIZES = {"vocab_size": 72, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "head_dim": 32}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "num_experts_per_tok": 2, "pad_token_id": 0}
FAMILIES = {
    "llama": {},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 32},
    "gpt_oss": {"num_local_experts": 4, "layer_types": ["sliding_attention"], "sliding_window": 3},
}


def model_of(family):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family])
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16)


def work(model):
    """Inference, two steps of decoding, and a training step on a batch that is padded on the right."""
    tokens, mask = torch.arange(3, 13).view(2, 5), torch.tensor([[1] * 5, [1, 1, 1, 0, 0]])
    with torch.no_grad():
        found = [(step := model.eval()(tokens)).logits]
        found += [model(tokens[:, :1], past_key_values=step.past_key_values).logits for _ in range(2)]
    (loss := model.train()(tokens, attention_mask=mask, labels=tokens, use_cache=False).loss).backward()
    return [*found, loss.detach(), *(each.grad for each in model.parameters())]


class Plain(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(24, 40), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(40, 8))


def plain_work():
    model, x = Plain().bfloat16(), torch.randn(2, 3, 24).bfloat16()
    model(x)  # It has no backward pass.
    for _ in range(3):
        model(x).sum().backward()
    (child := multiprocessing.get_context("fork").Process(target=lambda: [model(x) for _ in range(2)])).start()
    child.join()
    graphs = []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph.code) or graph, fullgraph=True)
    tensors = [compiled(x).detach(), model[0].weight.grad, torch.rand(3)]
    texts = [*graphs, torch.fx.symbolic_trace(model).code, *(sorted(vars(each)) for each in model.modules())]
    return {"plain": tensors, "texts": texts}


def main(file):
    torch.save({family: work(model_of(family)) for family in FAMILIES} | plain_work(), file)


if __name__ == "__main__":
    main(sys.argv[1])
