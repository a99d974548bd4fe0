import os
import sys

import common
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

torch.manual_seed(0)
config = LlamaConfig(vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
model, rows = LlamaForCausalLM(config), torch.randint(32, (common.ROWS, 8))
expected = common.trained_alone(model, rows, lambda model, rows: model(input_ids=rows, labels=rows).loss)
arguments = TrainingArguments(
    output_dir=sys.argv[1],
    per_device_train_batch_size=common.ROWS // int(os.environ["WORLD_SIZE"]),
    max_steps=common.STEPS,
    optim="sgd",
    learning_rate=common.RATE,
    lr_scheduler_type="constant",
    max_grad_norm=0,
    save_steps=2,
    report_to="none",
    disable_tqdm=True,
    use_cpu=not common.ON_GPU,
)
data = [{"input_ids": row, "labels": row} for row in rows]
trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data)
trainer.train()
trainer.evaluate()
trainer.accelerator.wait_for_everyone()
common.report(model, expected, trainer.is_local_process_zero())

if common.ON_GPU:
    saved = os.path.join(sys.argv[1], f"checkpoint-{common.STEPS}")
    loaded = LlamaForCausalLM.from_pretrained(saved, device_map={"": int(os.environ["LOCAL_RANK"])})
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())
