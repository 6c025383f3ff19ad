"""The blocks as modules, and the hook that runs them after a layer. Exported as remote code."""
