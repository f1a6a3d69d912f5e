"""The pause of the garbage collector leaves the program's own settings as they were."""

import gc

from autotune.compiler import gc_pause


def test_what_a_capture_made_is_not_walked_again_soon():
    # A `tune` earlier in this process leaves its objects frozen.
    gc.unfreeze()
    enabled, made = gc_pause.during(lambda: (gc.isenabled(), [[] for _ in range(5000)]))
    young = {id(each) for generation in (0, 1) for each in gc.get_objects(generation)}
    assert gc.isenabled() and not enabled and id(made[-1]) not in young


def test_frozen_objects_stay_frozen(request):
    gc.freeze()
    request.addfinalizer(gc.unfreeze)
    gc_pause.during(tuple)
    assert not any(each is vars(gc_pause) for each in gc.get_objects())
