/* The last rank to arrive executes (kernels/stream_flags.cuh), for ROUNDS rounds and grids of one or two BLOCKS.

   Each block of the executing grid replaces one word of every rank's array. Exactly one rank executes a round,
   once all are ready, and no stream passes before the work is complete. With GREEDY, a kernel of rank 0 that needs
   the whole GPU comes before each round. With FAILURE, rank VICTIM may stop before any round and the watchdog may
   fire at any time. Every other stream must reach its end, and no grid that arrives after the release may execute.

   Scopes are not modelled: a fence at the GPU's scope counts as one at the system's. */

#define DOG (BLOCKS * RANKS)
#ifdef FAILURE
#define AGENTS (DOG + 1)
#else
#define AGENTS DOG
#endif
#define X(r, block) ((r) * BLOCKS + (block))
#define ABORT (BLOCKS * RANKS)
#define DATA (ABORT + 1)
#define FLAG(r) (DATA + (r))
#define VERDICT(r) (DATA + RANKS + (r))
#define WORDS (DATA + 2 * RANKS)
#define READS(p, a) ((p) != DOG)
#include "memory.pml"

#define READY 1
#define DONE 2
#define EXECUTE 1
#define SKIP 2
#define RANK (ME % RANKS)
#define BLOCK (ME / RANKS)
#define INPUT (round[RANK])
#define RESULT (100 + INPUT)

byte arrivals, finished[RANKS];  /* only atomics touch these */
byte round[RANKS];               /* the last one whose input each rank has written */
byte resident[RANKS];            /* blocks of each rank's grid that have not ended */
bool second_may_start[RANKS];
byte executed;                   /* the last round that has had an executor */
bool failed, released;

/* A value that is not read again would only multiply the states. */
inline forget() { d_step { for (w : 0 .. DATA - 1) { agents[ME].seen[w] = 0 }; value = 0; r = 0 } }

inline announce(decision) { verdict = decision; store(ME, VERDICT(RANK), verdict) }

inline arrive() {
#ifdef ABORT_READ_FIRST
  atomic { acquire(ME); load(ME, ABORT, value) }
#endif
#ifndef NO_READY
  store(ME, FLAG(RANK), READY);
#endif
  atomic {
#ifndef NO_ARRIVAL_RELEASE
    release(ME);
#endif
    arrivals = (arrivals + 1) % RANKS;
    if
#ifdef FIRST_EXECUTES
    :: arrivals == 1 ->
#else
    :: arrivals == 0 ->
#endif
#ifndef NO_ARRIVAL_ACQUIRE
      acquire(ME);
#endif
      late = released
    :: else -> announce(SKIP)
    fi
  }
}

inline guard() {
  atomic {
#if !defined(ABORT_READ_FIRST) && !defined(NO_GUARD)
    load(ME, ABORT, value);
#endif
    if
    :: value -> announce(SKIP); forget()
    :: else ->
      assert(!late);
      for (r : 0 .. RANKS - 1) { assert(round[r] >= INPUT) }
      assert(executed == INPUT - 1);
      executed = INPUT;
      announce(EXECUTE)
    fi;
    late = false; r = 0
  }
}

inline work() {
  atomic {
    for (r : 0 .. RANKS - 1) {
      load(ME, X(r, BLOCK), value);
      assert(value == INPUT || failed);
      store(ME, X(r, BLOCK), RESULT)
    }
    forget()
  }
}

/* The count and the stores behind it are one step, since a store may take any time to arrive. */
inline finish_round() {
  atomic {
#if BLOCKS > 1 && !defined(NO_BLOCK_COUNT)
#ifndef NO_BLOCK_RELEASE
    release(ME);
#endif
    finished[RANK] = (finished[RANK] + 1) % BLOCKS;
#endif
    if
    :: finished[RANK] == 0 ->
      if
      :: verdict == EXECUTE ->
#ifndef NO_DONE_FENCE
        release(ME);
#endif
        for (r : 0 .. RANKS - 1) { store(ME, FLAG(r), DONE) }
      :: else
      fi;
#ifndef NO_CLEARING
      store(ME, VERDICT(RANK), 0)
#endif
    :: else
    fi;
    verdict = 0; r = 0
  }
}

inline run_block() {
  if :: verdict == EXECUTE -> work() :: else fi;
  finish_round();
#ifdef WAIT_IN_KERNEL
  BLOCK > 0 || PEEK(ME, FLAG(RANK)) & DONE;
#endif
  atomic { release(ME); resident[RANK]-- }
}

active [RANKS] proctype stream() {  /* and the first block of its grid */
  byte verdict, value, r;
  bool late;
  do
  :: INPUT == ROUNDS -> break
#ifdef FAILURE
  :: INPUT < ROUNDS && RANK == VICTIM -> break
#endif
  :: INPUT < ROUNDS ->
#ifdef GREEDY
    RANK > 0 || resident[1] + resident[RANKS - 1] == 0;
#endif
    atomic {
      round[RANK]++;
      for (r : 0 .. BLOCKS - 1) { store(ME, X(RANK, r), INPUT) }
      release(ME);  /* the end of the kernel before */
      forget();
      resident[RANK] = BLOCKS;
      second_may_start[RANK] = BLOCKS > 1
    }
    arrive();
    if :: !verdict -> guard() :: else fi;
    run_block();
    atomic {
      !resident[RANK] && memory[FLAG(RANK)] & DONE;
      acquire(ME);
      for (r : 0 .. BLOCKS - 1) { load(ME, X(RANK, r), value); assert(value == RESULT || failed) }
      forget()
    }
  od
}

#if BLOCKS > 1
active [RANKS] proctype second_block() {
  byte verdict, value, r;
end:
  do
  :: atomic {
      second_may_start[RANK] && PEEK(ME, VERDICT(RANK));
      second_may_start[RANK] = false;
      verdict = PEEK(ME, VERDICT(RANK));
#ifndef NO_VERDICT_ACQUIRE
      if :: verdict == EXECUTE -> acquire(ME) :: else fi
#endif
    }
    run_block()
  od
}
#endif

#define FORCED (READY | DONE)
#define FORCE(r) :: d_step { memory[FLAG((r) % RANKS)] != FORCED -> memory[FLAG((r) % RANKS)] = FORCED; released = true }

#ifdef FAILURE
active proctype watchdog() {
  byte r;
  atomic { failed = true; store(DOG, ABORT, 1) }
#ifndef NO_ABORT_FENCE
  release(DOG);
#endif
#ifdef ONE_RELEASE
  for (r : 0 .. RANKS - 1) { memory[FLAG(r)] = FORCED }
#else
end:
  do FORCE(0) FORCE(1) FORCE(2) od  /* one word at a time, in any order, again and again */
#endif
}
#endif
