"""torchrun --nproc-per-node 4 examples/train_ddp.py --hoarding-rank 3"""

from torch.nn.parallel import DistributedDataParallel
from transformer import train

import collexport

if __name__ == "__main__":
    collexport.enable()
    train(DistributedDataParallel)
