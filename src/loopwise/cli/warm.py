"""`loopwise warm`."""

import loopwise
from loopwise.cli import options
from loopwise.cli.arrays import read_feeds
from loopwise.cli.options import console
from loopwise.errors import OptionError
from loopwise.runtime.cache import Cache
from loopwise.tools.made_up import first_that_runs

_REMEDY = "Set LOOPWISE_CACHE to a folder of your own."


@options.with_flags(keywords=options.model_keywords)
def warm(
    model: options.ModelPath,
    feeds: options.ArrayFiles = None,
    *,
    keywords: options.Keywords,
    precision: options.PrecisionFlag = "float32",
    threads: options.ThreadsFlag = None,
    cycle_detection: options.CycleDetectionFlag = "incremental",
) -> None:
    """Compile a model for all sizes, into the cache. Missing feeds are made up."""
    if (cache := Cache.chosen(True)) is None:
        raise OptionError(f"The cache is off, so nothing would be kept.\n  {_REMEDY}")
    keywords.update(precision=precision)
    compiled = loopwise.compile(model, threads=threads, cycle_detection=cycle_detection, **keywords)
    first_that_runs(compiled.warm, compiled.inputs, read_feeds(feeds or (), compiled.inputs), {})
    cache.store(key := ("warm", str(model)), True)
    if not cache.load(key):
        raise OptionError(f'Cannot write to the cache "{cache.folder}".\n  {_REMEDY}')
    console.print(f'The code is in "{cache.folder}".')
