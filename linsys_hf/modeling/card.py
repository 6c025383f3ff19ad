"""The model card of a saved looped transformer."""

import json

from huggingface_hub import ModelCardData

from linsys_hf.modeling.looped import LoopedTransformerConfig


def render_model_card(config: LoopedTransformerConfig, parameter_count: int, repo_id: str) -> str:
    """Return Markdown with Hub metadata. User text is escaped as one line of JSON in a code block."""
    n, p = config.num_unknowns, config.modulus
    metadata = ModelCardData(library_name="transformers", tags=["looped-transformer", "linear-systems"])
    origin = f"Origin of the weights:\n\n    {json.dumps(config.provenance)}\n\n" if config.provenance else ""
    return f"""---
{metadata.to_yaml()}
---

# A looped transformer for linear systems over GF({p})

One block of {parameter_count:,} parameters (width {config.hidden_size}, {config.num_attention_heads} heads), \
applied repeatedly to a random initial state, for full-rank systems A x = b (mod {p}) with {n} unknowns. The \
architecture is that of Lai, Bao, Quinn and Gilpin, *Fractal basins trap latent reasoning* (arXiv 2609.04963).

{origin}## Usage

This requires only torch and transformers. With the `kuramoto-hf` package, `linsys eval` measures the model's accuracy \
and `linsys basin` maps its settle times.

```python
import numpy as np
from transformers import AutoModel

model = AutoModel.from_pretrained({json.dumps(repo_id)}, trust_remote_code=True)
print(model.solve(np.tri({n}), np.ones({n})))
```

The model can be wrong. `solve` checks its answer against the system and reports the result.
"""
