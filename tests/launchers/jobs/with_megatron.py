"""megatron-core's GPT on two tensor-parallel ranks. Rank 1 uploads metrics in each step."""

import contextlib
import itertools
import time

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig
from steering import ACCELERATOR_SECONDS, Sequences, is_over, leave_result, upload_metrics
from transformer import LENGTH, VOCABULARY

import collexport

collexport.enable()

# megatron-core expects a GPU in these places.
torch.cuda.current_device = lambda: "cpu"
tensor_parallel.random.CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()

dist.init_process_group("gloo")
parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
collexport.name_group(parallel_state.get_tensor_model_parallel_group(), "tp")

torch.manual_seed(0)
config = TransformerConfig(
    num_layers=2,
    hidden_size=32,
    num_attention_heads=4,
    tensor_model_parallel_size=2,
    use_cpu_initialization=True,
    hidden_dropout=0,
    attention_dropout=0,
)
model = GPTModel(config, get_gpt_layer_local_spec(), VOCABULARY, LENGTH)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, foreach=False)
positions, mask = torch.arange(LENGTH).expand(8, -1), torch.ones(1, 1, LENGTH, LENGTH).triu(1).bool()
rank, losses, batches = dist.get_rank(), [], iter(torch.utils.data.DataLoader(Sequences(), 8))
for step in itertools.count():
    if is_over(rank, step):
        break
    tokens = next(batches)
    loss = model(tokens[:, :-1], positions, mask, labels=tokens[:, 1:]).mean()
    time.sleep(ACCELERATOR_SECONDS)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
    if rank == 1:
        upload_metrics()
leave_result(rank, losses=losses, steps=step)
dist.destroy_process_group()
