/* The parts of the stand-in that need no GIL or must have no Python frame: streams, and waits for them.
 *
 * A cell is a counter in memory that only rises. A stream is a thread that runs instructions in order. */
#include <Python.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

enum { SET, AWAIT, PAUSE };
enum { RING = 1 << 16 };
static const double POLL_SECONDS = 0.002, REST_SECONDS = 0.006, SPIN_SHARE = 0.25;

typedef struct {
    int operation;
    atomic_long *cell;
    long value; /* Microseconds, for PAUSE. */
    long repairs;
} Instruction;

typedef struct {
    Instruction ring[RING];
    long pushed;
    atomic_long taken;
    sem_t ready;
} Stream;

static atomic_long repairs;

static void repair(int signal) { repairs++; }

static double read_clock(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

static void rest(double seconds) { nanosleep(&(struct timespec){0, seconds * 1e9}, NULL); }

static void execute(Instruction next) {
    double end = read_clock(CLOCK_MONOTONIC) + next.value * 1e-6;
    if (next.operation == SET)
        *next.cell = next.value;
    while (repairs == next.repairs &&
           (next.operation == PAUSE ? read_clock(CLOCK_MONOTONIC) < end : *next.cell < next.value))
        rest(POLL_SECONDS);
}

static void *run_stream(void *argument) {
    Stream *stream = argument;
    for (;;)
        if (sem_wait(&stream->ready) == 0) {
            execute(stream->ring[stream->taken % RING]);
            stream->taken++;
        }
    return NULL;
}

static PyObject *new_stream(PyObject *module, PyObject *unused) {
    Stream *stream = calloc(1, sizeof(Stream));
    pthread_t thread;
    if (!stream || sem_init(&stream->ready, 0, 0) || (errno = pthread_create(&thread, NULL, run_stream, stream)))
        return PyErr_SetFromErrno(PyExc_OSError);
    return PyLong_FromVoidPtr(stream);
}

static PyObject *push(PyObject *module, PyObject *arguments) {
    Py_ssize_t address, cell;
    Instruction next = {.repairs = repairs};
    if (!PyArg_ParseTuple(arguments, "ninl", &address, &next.operation, &cell, &next.value))
        return NULL;
    Stream *stream = (Stream *)address;
    if (stream->pushed - stream->taken == RING)
        return PyErr_Format(PyExc_OverflowError, "a stream holds at most %d instructions", RING);
    next.cell = (atomic_long *)cell;
    stream->ring[stream->pushed++ % RING] = next;
    sem_post(&stream->ready);
    Py_RETURN_NONE;
}

/* Takes a device.Wait. Like a wait in CUDA, it lets no signal handler of Python's run. */
static int block(PyObject *wait) {
    Py_ssize_t address;
    long value;
    double seconds;
    int spins, holds_gil;
    if (!PyArg_ParseTuple(wait, "nldpp", &address, &value, &seconds, &spins, &holds_gil))
        return -1;
    atomic_long *cell = (atomic_long *)address;
    double began = read_clock(CLOCK_MONOTONIC), used = read_clock(CLOCK_THREAD_CPUTIME_ID), waited;
    PyThreadState *released = holds_gil ? NULL : PyEval_SaveThread();
    while (*cell < value && (waited = read_clock(CLOCK_MONOTONIC) - began) < seconds)
        if (!spins)
            rest(Py_MIN(seconds, 0.1));
        else if (read_clock(CLOCK_THREAD_CPUTIME_ID) - used > SPIN_SHARE * waited)
            rest(REST_SECONDS); /* Only while it has had its share, so that it still spins on a busy machine. */
    if (released)
        PyEval_RestoreThread(released);
    return 0;
}

/* drive(function, *arguments) runs a generator, and blocks on each wait that it yields. A suspended generator is on no
 * thread's stack, so the caller's frame is the innermost meanwhile. */
static PyObject *drive(PyObject *module, PyObject *arguments, PyObject *keywords) {
    PyObject *function = PyTuple_GetItem(arguments, 0);
    PyObject *others = function ? PyTuple_GetSlice(arguments, 1, PY_SSIZE_T_MAX) : NULL;
    PyObject *generator = others ? PyObject_Call(function, others, keywords) : NULL;
    PyObject *result = NULL;
    while (generator && PyIter_Send(generator, Py_None, &result) == PYGEN_NEXT) {
        int failed = block(result);
        Py_CLEAR(result);
        if (failed)
            break;
    }
    Py_XDECREF(others);
    Py_XDECREF(generator);
    return result;
}

static PyObject *as_method(PyObject *module, PyObject *callable) { return PyInstanceMethod_New(callable); }

static PyMethodDef functions[] = {
    {"new_stream", new_stream, METH_NOARGS},
    {"push", push, METH_VARARGS},
    {"drive", (PyCFunction)drive, METH_VARARGS | METH_KEYWORDS},
    {"as_method", as_method, METH_O},
    {NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "native", NULL, -1, functions};

PyMODINIT_FUNC PyInit_native(void) {
    sigaction(SIGUSR2, &(struct sigaction){.sa_handler = repair, .sa_flags = SA_RESTART}, NULL);
    return PyModule_Create(&definition);
}
