"""The tasks. Each is a subclass of `base.Task`, decorated with `@register`, in a module of this package."""
