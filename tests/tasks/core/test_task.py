import pickle

import tensorprep as tp
from tensorprep.flows.execute.state import RunState
from tensorprep.flows.spec.job import Job
from tensorprep.flows.spec.options import Options
from tests.helpers import write_lines


def test_only_a_fit_takes_the_words_of_a_table_to_its_worker():
    path = write_lines("words.csv", ["word,size", *(f"w{n % 500}x,{n % 7}" for n in range(5000))])
    source = {"path": path, "columns": {"word": "category"}}
    state = RunState(Job.of(tp.Pipeline(source=source), Options()))
    rows = state.plan().steps["normalise"].missing[:10]
    sent = {a: pickle.dumps(state.task(a, rows).detached(1, None)) for a in ("fit", "compute")}
    assert (b"w499x" in sent["fit"], b"w499x" in sent["compute"]) == (True, False)
