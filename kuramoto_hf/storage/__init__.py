"""The on-disk formats of adapters and standalone exports, and the remote code that loads them."""
