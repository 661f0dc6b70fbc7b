"""Decides when a model is compiled, and for which sizes.

1. The first run is compiled for its own sizes.
2. When they change, all open sizes become run-time ones, except those that are now 1.
3. A third compile is for one of those that changes too, or else for another 1 that keeps recurring.

A later stage, whose sizes come from data, is compiled for all sizes at once.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from loopwise.errors import LoopwiseError, RecompileWarning, UnsupportedError
from loopwise.jit.orders import Fixing, Order, exact_order, general_order
from loopwise.jit.recipe import Recipe
from loopwise.jit.stages import Run, Staged
from loopwise.jit.supplier import Supplier, Variant
from loopwise.runtime.executable import Binding
from loopwise.runtime.memory import Array

_MOST_VARIANTS = 16
_USUAL_COMPILES = 3
_RECURRING = 3  # Runs with the same sizes of 1, from which they are worth code of their own.


class Compiled(NamedTuple):
    variant: Variant
    order: Order


class Variants:
    """The code that has been compiled for one recipe. Fixed inputs have theirs from the start."""

    def __init__(self, recipe: Recipe, compile_stage: Callable[[Recipe], Run]) -> None:
        self.recipe, self.supplier = recipe, Supplier(recipe, compile_stage)
        self.compiled: list[Compiled] = []  # Those with the fewest run-time sizes come first.
        self._examples: list[Order] = []  # The runs that needed other code.
        self._ones = Counter[tuple[int, ...]]()  # Runs, by the run-time sizes that were 1 in them.
        self._refusal = ""  # The compiler's last reason against run-time sizes.
        self._has_warned = self._is_warm = False
        outline = recipe.recall("outline", lambda: self.supplier.compiler.outline())
        if isinstance(outline, UnsupportedError):
            raise outline
        self.outline = outline
        required = {each.name: each.shape for each in outline.inputs if not each.is_optional}
        known = {name: fixed for name, s in required.items() if (fixed := _fixed(s)) is not None}
        if len(known) == len(required) and known.keys().isdisjoint(
            [*outline.deciding, *outline.elements]
        ):
            self._compile(Order(known | ({outline.key: (2,)} if outline.key else {}), {}, {}))

    def bind(self, feeds: Mapping[str, Array]) -> tuple[Binding, bool]:
        """A binding, and whether it may be kept. If not, the next such run must ask again."""
        for variant, _ in self.compiled:
            if binding := variant.bind(feeds):
                break
        else:
            binding = _bound(variant := self._compile(self._exact(feeds)), feeds)
        order = next(each.order for each in self.compiled if each.variant is variant)
        if order.example and 1 in (n for name in order.shapes for n in feeds[name].shape):
            return self._for_ones(binding, order, feeds)
        return binding, True

    def warm(self, feeds: Mapping[str, Array]) -> list[Binding]:
        """Compile all that later runs may need. Gives a binding of each variant for `feeds`."""
        opened = partial(general_order, [exact := self._exact(feeds)], self.outline)
        usual, widest = opened(Fixing.ONES), opened(Fixing.NOTHING)
        found = [self._attempt(order) for order in (usual, widest) if widest.example]
        if found and found[0] and len(usual.example) > 1:
            self._attempt(self.supplier.single_step(usual) or usual)
        refusal = self._refusal if found and not found[0] else ""
        if refusal:
            found.append(self._attempt(opened(Fixing.LATEST)))
        variants = dict.fromkeys(filter(None, found))
        bindings = [_bound(each, feeds) for each in variants] or [self.bind(feeds)[0]]
        self._is_warm, self._examples = True, self._examples or [exact]
        self.recipe.store("warm", True)
        if refusal and not found[1]:
            self._warn(refusal)
        return bindings

    def _exact(self, feeds: Mapping[str, Array]) -> Order:
        return exact_order(feeds, self.outline)

    def _compile(self, exact: Order) -> Variant:
        """Code that fits the run which `exact` describes, and more if more is likely to come."""
        earlier = [order for order in self._examples if order.is_like(exact)]
        examples = [*earlier, exact]
        has_changed = any(a != b for order in earlier for a, b in order.beside(exact))
        variant = None if has_changed else self._kept(self.supplier.cached(exact), exact)
        variant = variant or self._stored(exact)
        if not variant and (has_changed or self.recipe.is_later_stage):
            rivals = (order for _, order in self.compiled if not order.changed_values(exact))
            generals = sum(bool(order.example) for order in rivals)
            first = Fixing(0 if self.recipe.is_later_stage else max(Fixing.LATEST - generals, 0))
            levels = (level for level in Fixing if level >= first)
            orders = (general_order(examples, self.outline, level) for level in levels)
            # If all fail, fixed sizes either work, or give the message in plain numbers.
            variant = next(filter(None, (self._attempt(o) for o in orders if o.example)), None)
        if not variant:
            variant = self.supplier.cached(exact) or self.supplier.fresh(exact)
            self._kept(variant, exact)
            if has_changed and self._refusal and not self.compiled[-1].order.example:
                self._warn(self._refusal)
        if len(earlier) > _USUAL_COMPILES:
            self._warn(self._reason_beside(earlier[-1], exact))
        self._examples = [*self._examples[-_MOST_VARIANTS:], exact]
        return variant

    def _for_ones(
        self, general: Binding, order: Order, feeds: Mapping[str, Array]
    ) -> tuple[Binding, bool]:
        """Code that must also suit long inputs runs a single frame or token at half the speed."""
        exact = self._exact(feeds)
        shapes = order._replace(elements={}).beside(exact._replace(elements={}))
        ones = tuple(sorted({size for size, given in shapes if size < 0 and given == 1}))
        if not ones or self.recipe.is_later_stage or self._ones[ones] >= _RECURRING:
            return general, True
        self._ones[ones] += 1
        variant = self._stored(exact, len(order.example)) if self._ones[ones] == 1 else None
        is_warm = self._is_warm or self.recipe.load("warm")
        may_compile = not is_warm and len(self.compiled) < _USUAL_COMPILES
        if not variant and may_compile:
            if self._ones[ones] < _RECURRING:
                return general, False
            examples = [each for each in (*self._examples, exact) if each.is_like(exact)]
            variant = self._attempt(general_order(examples, self.outline, Fixing.LATEST))
        self._ones[ones] = _RECURRING
        return _bound(variant, feeds) if variant else general, True

    def _attempt(self, order: Order) -> Variant | None:
        """None if the model forbids the sizes of `order`. Other processes will find the code."""
        exact = order.with_fixed(set(range(len(order.example))))
        for variant, known in self.compiled:
            if known[:2] == order[:2] and known.covers(exact) and _fits(variant, exact):
                return variant
        if refusal := self.recipe.load(("refused", order)):
            self._refusal = refusal
            return None
        try:
            variant = self.supplier.cached(order) or self.supplier.fresh(order)
        except LoopwiseError as error:
            self._refusal = str(error).splitlines()[0]
            self.recipe.store(("refused", order), self._refusal)
            return None
        self.recipe.store("general", [order, *(self.recipe.load("general") or ())][:_MOST_VARIANTS])
        return self._kept(variant, order)

    def _stored(self, exact: Order, fewer_than: float = float("inf")) -> Variant | None:
        """The cache's code with the fewest run-time sizes that fits, whichever process made it."""
        orders: list[Order] = self.recipe.load("general") or []
        for order in sorted(orders, key=lambda each: len(each.example)):
            if len(order.example) < fewer_than and order.covers(exact):
                variant = self.supplier.cached(order)
                if variant and _fits(variant, exact):
                    return self._kept(variant, order)
        return None

    def _kept(self, variant: Variant | None, order: Order) -> Variant | None:
        if variant:
            # Of equally general ones the latest comes first, and the oldest fixed one is let go.
            compiled = sorted([Compiled(variant, order), *self.compiled], key=_run_time_sizes)
            if len(compiled) > _MOST_VARIANTS:
                fewest = _run_time_sizes(compiled[0])
                del compiled[max(sum(_run_time_sizes(c) == fewest for c in compiled) - 1, 1)]
            self.compiled = compiled
        return variant

    def _reason_beside(self, earlier: Order, exact: Order) -> str:
        for name in earlier.changed_values(exact):
            return f'The values of "{name}" are compiled into {self.outline.deciding[name]}.'
        return self._refusal or "Its sizes keep breaking what earlier code assumed of them."

    def _warn(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            message = (
                f"The model is compiled again for each new size or value.\n  {reason}\n  "
                "Pad the inputs to a few sizes, or fix such a value with `constants`."
            )
            warnings.warn(message, RecompileWarning, stacklevel=2)


def _run_time_sizes(compiled: Compiled) -> int:
    return len(compiled.order.example)


def _fits(variant: Variant, exact: Order) -> bool:
    first = variant.first if isinstance(variant, Staged) else variant
    return first.fits(exact.shapes, exact.elements)


def _bound(variant: Variant, feeds: Mapping[str, Array]) -> Binding:
    binding = variant.bind(feeds)
    assert binding is not None
    return binding


def _fixed(shape: tuple[int | str, ...] | None) -> tuple[int, ...] | None:
    sizes = tuple(size for size in shape or () if isinstance(size, int))
    return sizes if sizes == shape else None
