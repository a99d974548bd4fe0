/* Stream flags with fixed executors (transport/protocols.py, kernels/stream_flags.cuh).

   The CPU of an idle stream takes the same steps in the same order, so this covers it too.
   A call of ROUNDS rounds is replayed CALLS times with the same constants. Every result is right unless the
   Group has failed, and no kernel runs on arrays that were not made ready. With FAILURE, rank VICTIM may stop
   anywhere, the watchdog may fire at any time, and every other stream must reach its end. */

#define AGENTS (RANKS + 1)
#define DOG RANKS
#define PAIRS (2 * EXECUTORS * RANKS)
#define ABORT PAIRS
#define DATA (PAIRS + 1)
#define WORDS (DATA + PAIRS)
#define READS(p, a) ((p) != DOG && ((a) == ABORT -> (p) < EXECUTORS : (a) % RANKS == (p) || (a) / RANKS % EXECUTORS == (p)))
#include "memory.pml"

#define READY 1
#define DONE 2
#ifdef ONE_SLOT
#define SET(round) 0
#else
#define SET(round) ((round) % 2)
#endif
#define STAGING(round, e, r) (((round) % 2 * EXECUTORS + (e)) * RANKS + (r))
#define FLAG(round, e, r) (DATA + (SET(round) * EXECUTORS + (e)) * RANKS + (r))
#define INPUT(round) (1 + call * ROUNDS + (round))
#define RESULT(round) (100 + INPUT(round))

bool failed;         /* the alarm, which the next call raises */
byte ready[RANKS];  /* the last input that each rank has made ready */

inline may_stop() {
#ifdef FAILURE
  if :: ME == VICTIM -> goto stopped :: skip fi
#else
  skip
#endif
}

inline make_ready(round) {
  atomic {
    for (e : 0 .. EXECUTORS - 1) { store(ME, STAGING(round, e, ME), INPUT(round)) }
    ready[ME] = INPUT(round);
#ifndef NO_READY_FENCE
    release(ME);  /* the driver's, before a stream's write */
#endif
    for (e : 0 .. EXECUTORS - 1) { store(ME, FLAG(round, e, ME), READY) }
  }
}

inline kernel() {
  atomic {
    acquire(ME);
    load(ME, ABORT, value);
#ifdef NO_GUARD
    value = 0;
#endif
    for (r : 0 .. RANKS - 1) { assert(value || ready[r] >= INPUT(n)) }
  }
  if
  :: value -> value = 0
  :: else ->
    atomic {
      for (r : 0 .. RANKS - 1) {
        load(ME, STAGING(n, ME, r), value);
        assert(value == INPUT(n) || failed);
        store(ME, STAGING(n, ME, r), RESULT(n))
      }
      value = 0;
#ifndef NO_DONE_FENCE
      release(ME);
#endif
      for (r : 0 .. RANKS - 1) { store(ME, FLAG(n, ME, r), DONE) }
    }
  fi
}

active [RANKS] proctype stream() {
  byte call, n, e, r, value;
  for (call : 0 .. CALLS - 1) {
    may_stop();
    make_ready(0);
    for (n : 0 .. ROUNDS - 1) {
      if :: n + 1 < ROUNDS -> make_ready(n + 1) :: else fi;
      may_stop();
      if
      :: ME < EXECUTORS ->
        for (r : 0 .. RANKS - 1) { r == ME || PEEK(ME, FLAG(n, ME, r)) & READY }
        kernel()
      :: else
      fi;
      for (e : 0 .. EXECUTORS - 1) { e == ME || PEEK(ME, FLAG(n, e, ME)) & DONE }
      atomic {
        acquire(ME);
        for (e : 0 .. EXECUTORS - 1) { load(ME, STAGING(n, e, ME), value); assert(value == RESULT(n) || failed) }
        value = 0
      }
    }
  }
stopped:
  skip
}

#define FORCED (READY | DONE)
#define FORCE(i) :: d_step { (i) < PAIRS && memory[DATA + (i) % PAIRS] != FORCED -> memory[DATA + (i) % PAIRS] = FORCED }
#define FORCE4(i) FORCE(i) FORCE(i + 1) FORCE(i + 2) FORCE(i + 3)

#ifdef FAILURE
active proctype watchdog() {
  byte flag;
  atomic { failed = true; store(DOG, ABORT, 1) }
#ifndef NO_ABORT_FENCE
  release(DOG);
#endif
#ifdef ONE_RELEASE
  for (flag : DATA .. WORDS - 1) { memory[flag] = FORCED }
#else
end:
  do FORCE4(0) FORCE4(4) FORCE4(8) od  /* one word at a time, in any order, again and again */
#endif
}
#endif
