import queue
import threading
from concurrent.futures import ThreadPoolExecutor

from collexport.probe.sampling import stacks
from collexport.probe.sampling.progress import ProgressMeter


def test_if_the_thread_that_enabled_runs_no_code_of_the_users_the_stack_is_of_one_that_does():
    asked, answers = queue.SimpleQueue(), queue.SimpleQueue()

    def ask():
        answers.put(stacks.sample(asked.get(), ProgressMeter(), has_device=False))

    with ThreadPoolExecutor(1) as idle:
        threading.Thread(target=ask).start()
        asked.put(idle.submit(threading.get_ident).result())
        assert answers.get().where.startswith("test_stacks.py:")
