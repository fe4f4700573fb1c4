/* Hashes the Python stack, to tell call sites apart. It needs no GIL, since only a thread itself changes
 * its own frames. This is C because Python's internal headers are. */
#define Py_BUILD_CORE
#include <Python.h>
#include <frameobject.h>
#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe_structs.h>
#elif PY_VERSION_HEX >= 0x030B0000
#include <internal/pycore_frame.h>
#endif

/* The user's own line is seldom further up. */
enum { MAX_DEPTH = 48 };

#if PY_VERSION_HEX >= 0x030D0000
#define EACH_FRAME _PyInterpreterFrame* frame = thread->current_frame; frame && depth--; frame = frame->previous
#define INSTRUCTION (uint64_t) frame->instr_ptr
#elif PY_VERSION_HEX >= 0x030B0000
#define EACH_FRAME \
  _PyInterpreterFrame* frame = thread->cframe->current_frame; frame && depth--; frame = frame->previous
#define INSTRUCTION (uint64_t) frame->prev_instr
#else
#define EACH_FRAME PyFrameObject* frame = thread->frame; frame && depth--; frame = frame->f_back
#define INSTRUCTION ((uint64_t)frame->f_code << 16 ^ (uint64_t)frame->f_lasti)
#endif

uint64_t collexport_stack_hash(void) {
  PyThreadState* thread = PyGILState_GetThisThreadState();
  uint64_t hash = 0;
  int depth = MAX_DEPTH;
  if (thread) {
    for (EACH_FRAME) hash = (hash ^ hash >> 29 ^ INSTRUCTION) * 0x9e3779b97f4a7c15;
  }
  return hash;
}
