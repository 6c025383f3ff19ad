def test_import_loads_neither_peft_nor_matplotlib(run_python):
    code = """
        import sys
        from linsys_hf import LoopedTransformer, basin, evaluate, fractal, task
        print(*(name in sys.modules for name in ("peft", "kuramoto_hf", "matplotlib")))
        from linsys_hf import plots
        print(plots.plot_series.__name__, fractal.basin_entropy is basin.basin_entropy)
    """
    assert run_python(code).split() == ["False", "False", "False", "plot_series", "True"]
