import torch.distributed as dist
from proof import Model, report, samples
from transformers import Trainer, TrainingArguments

model = Model()
arguments = TrainingArguments("out", use_cpu=True, per_device_train_batch_size=4, save_strategy="no", report_to=[])
Trainer(model, arguments, train_dataset=samples()).train()
report(model)
dist.barrier()
dist.destroy_process_group()
