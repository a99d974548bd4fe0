// Runs the threads of a block as fibers. The caller decides which block and which of its warps go on.

#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <ucontext.h>

#define SHIM_RUNTIME
#include "shim.h"

namespace shim {
Place place;
u64 steps;

constexpr u32 kMostThreads = 1024, kWarp = 32, kStackBytes = 64 << 10;
constexpr int kEnded = -1, kRunning = 0;  // any other result of a step is a signal
enum State : char { kNew, kReady, kAtBarrier, kExited };
using Entry = void (*)(const void*);

struct Fiber { jmp_buf registers; Fiber* next_idle; };

struct Block {
  Entry entry;
  const void* argument;
  u32 index, blocks, threads;
  u32 exited, waiting, votes, outcome;
  State states[kMostThreads];
  Fiber* fibers[kMostThreads];
  alignas(16) char shared[kSharedBytes];
};

static jmp_buf scheduler;
static Fiber *idle, *fiber;
static Block* block;
static __thread bool in_kernel;
static int caught;

// _setjmp, unlike swapcontext, makes no system call.
void yield() {
  if (!_setjmp(fiber->registers)) _longjmp(scheduler, 1);
}

static void serve() {
  for (;;) {
    block->entry(block->argument);
    block->states[place.thread.x] = kExited;
    block->exited++;
    fiber->next_idle = idle, idle = fiber;
    yield();
  }
}

static void resume(u32 thread) {
  place.thread.x = thread;
  if (_setjmp(scheduler)) return;
  if (block->states[thread] == kReady) _longjmp((fiber = block->fibers[thread])->registers, 1);
  block->states[thread] = kReady;
  if ((fiber = block->fibers[thread] = idle)) {
    idle = fiber->next_idle;
    _longjmp(fiber->registers, 1);
  }
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = mmap(0, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, serve, 0);
  fiber = block->fibers[thread] = new Fiber;
  setcontext(&context);
}

u32 barrier(bool vote) {
  block->states[place.thread.x] = kAtBarrier;
  block->waiting++;
  block->votes += vote;
  yield();
  return block->outcome;
}

static void open_barrier() {
  block->outcome = (block->votes ? kAny : 0) | (block->votes == block->waiting ? kAll : 0);
  block->waiting = block->votes = 0;
  for (u32 thread = 0; thread < block->threads; thread++)
    if (block->states[thread] == kAtBarrier) block->states[thread] = kReady;
}

u32 load(const u32* word) { return yield(), *word; }
void store(u32* word, u32 value) { yield(), *word = value; }

u32 increment(u32* word, u32 last) {
  const u32 before = load(word);
  *word = before >= last ? 0 : before + 1;
  return before;
}

u32 add(u32* word, u32 term) { return yield(), (*word += term) - term; }

u64 flip(u64* word, u64 bits) {
  if (u64(word) % 8) __builtin_trap();
  return yield(), (*word ^= bits) ^ bits;
}

// Only each half of a pair arrives whole.
void load_pair(const void* pair, u64& first, u64& second) {
  if (u64(pair) % 16) __builtin_trap();
  yield(), first = ((const u64*)pair)[0];
  yield(), second = ((const u64*)pair)[1];
}

void store_pair(void* pair, u64 first, u64 second) {
  if (u64(pair) % 16) __builtin_trap();
  yield(), ((u64*)pair)[0] = first;
  yield(), ((u64*)pair)[1] = second;
}

float from_half(u16 bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  float size = exponent ? __builtin_ldexpf(1024 + fraction, exponent - 25) : __builtin_ldexpf(fraction, -24);
  if (exponent == 31) size = fraction ? __builtin_nanf("") : __builtin_inff();
  return bits >> 15 ? -size : size;
}

// Round to nearest, ties to even: to float16 with 10 bits of fraction, or to bfloat16 with 7.
u16 to_half(float x, int fraction_bits) {
  if (x != x) return 0x7fff;
  const int lowest = 2 - (1 << (14 - fraction_bits)), infinity = 0x8000 - (1 << fraction_bits);
  const int sign = __builtin_signbit(x) ? 0x8000 : 0;
  if (__builtin_isinf(x)) return sign | infinity;
  const int exponent = x && __builtin_ilogbf(x) > lowest ? __builtin_ilogbf(x) : lowest;
  const int units = __builtin_rint(__builtin_ldexp(__builtin_fabsf(x), fraction_bits - exponent));
  const int size = ((exponent - lowest) << fraction_bits) + units;
  return sign | (size < infinity ? size : infinity);
}

// A crash, or a step that spans two ticks of the timer, ends the step and not the process.
constexpr int kSignals[] = {SIGSEGV, SIGBUS, SIGILL, SIGTRAP, SIGFPE, SIGVTALRM};
static struct sigaction former[NSIG];

static void on_signal(int number) {
  static u64 at_last_tick;
  if (number == SIGVTALRM && (!in_kernel || at_last_tick != steps)) {
    at_last_tick = steps;
  } else if (in_kernel) {
    caught = number;
    _longjmp(scheduler, 1);
  } else {
    sigaction(number, former + number, 0);
    raise(number);
  }
}

extern "C" {
void catch_signals(bool on) {
  struct sigaction action = {};
  action.sa_handler = on_signal;
  action.sa_flags = SA_NODEFER | SA_RESTART;
  const timeval tick = {0, on ? 500000 : 0};
  const itimerval timer = {tick, tick};
  setitimer(ITIMER_VIRTUAL, &timer, 0);
  for (int number : kSignals) sigaction(number, on ? &action : former + number, on ? former + number : 0);
}

Block* start_block(Entry entry, const void* argument, u32 index, u32 blocks, u32 threads) {
  Block* made = new Block{entry, argument, index, blocks, threads};
  __builtin_memset(made->shared, 0xa5, kSharedBytes);
  return made;
}

// Let each thread of the warps in a mask run to its next barrier or access of a flag. A block that ends is freed.
int step_block(Block* chosen, u32 warps) {
  block = chosen, caught = 0, steps++;
  place = {{}, {block->index}, {block->blocks}, block->shared};
  in_kernel = true;
  for (u32 thread = 0; thread < block->threads && !caught; thread++)
    if (!(warps >> thread / kWarp & 1)) thread += kWarp - 1;
    else if (block->states[thread] <= kReady) resume(thread);
  in_kernel = false;
  if (caught) return caught;
  if (block->exited == block->threads) return delete block, kEnded;
  if (block->exited + block->waiting == block->threads) open_barrier();
  return kRunning;
}
}
}  // namespace shim
