/* The last rank to arrive executes (kernels/stream_flags.cuh), for ROUNDS rounds and grids of one or two BLOCKS.

   Each block of the executing grid replaces one word of every rank's array. Exactly one rank executes a round,
   once all are ready, and no stream passes before the work is complete. With GREEDY, a kernel of rank 0 that needs
   the whole GPU comes before each round. With CLEAR, each rank may change at any round to clearing its flag and
   waiting for either bit. With FAILURE, rank VICTIM may stop before any round and the watchdog may fire at any time.
   Every other stream must reach its end. No grid may execute that starts after the release, or for a round to which
   some rank has not come.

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

#define EVEN 1
#define ODD 2
#define SKIP 4
#define OWN (1 << RANK)
#define ALL ((1 << RANKS) - 1)
#define PARITY (INPUT % 2 -> EVEN : ODD)  /* as the CPU counts it */
#define AWAITED (clears[RANK] -> (EVEN | ODD) : PARITY)
#define RANK (ME % RANKS)
#define BLOCK (ME / RANKS)
#define INPUT (round[RANK])
#define RESULT (100 + INPUT)

byte arrivals, finished[RANKS];  /* a mask and counts, which only atomics touch */
byte round[RANKS];               /* the last one whose input each rank has written */
byte resident[RANKS];            /* blocks of each rank's grid that have not ended */
bool second_may_start[RANKS], clears[RANKS];
byte executed;                   /* the last round that has had an executor */
bool failed, released;

/* A value that is not read again would only multiply the states. */
inline forget() { d_step { for (w : 0 .. DATA - 1) { agents[ME].seen[w] = 0 }; value = 0; r = 0 } }

/* The abort word may be read at any time before the verdict. The earliest is the worst.
   A kernel that relies on a recent read does so before any release, by the watchdog's delay, which is not modelled. */
inline read_abort() {
  atomic {
    acquire(ME);  /* the start of the kernel */
    late = released;
#ifndef NO_GUARD
    load(ME, ABORT, aborted)
#endif
  }
}

inline clear() {
#ifndef NO_FLAG_CLEARED
  store(ME, FLAG(RANK), 0);
#endif
#ifndef NO_CLEAR_FENCE
  release(ME)
#endif
}

inline arrive() {
  atomic {
#ifdef COUNT
    arrivals = (arrivals + 1) % RANKS;
    verdict = (arrivals -> SKIP : PARITY);
#else
    arrivals = arrivals ^ OWN;
    verdict = (arrivals & OWN -> EVEN : ODD);
    assert(verdict == PARITY);
#ifdef FIRST_EXECUTES
    verdict = (arrivals == (verdict == EVEN -> OWN : ALL ^ OWN) -> verdict : SKIP);
#else
    verdict = (arrivals == (verdict == EVEN -> ALL : 0) -> verdict : SKIP);
#endif
#endif
    if
    :: verdict == SKIP || aborted -> verdict = SKIP; forget()
    :: else ->
#ifndef NO_ARRIVAL_ACQUIRE
      acquire(ME);
#endif
      assert(!late);
      for (r : 0 .. RANKS - 1) { assert(round[r] >= INPUT) }
      assert(executed == INPUT - 1);
      executed = INPUT
    fi;
    store(ME, VERDICT(RANK), verdict);
    late = false; aborted = false; r = 0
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
      :: verdict != SKIP ->
#ifndef NO_DONE_FENCE
        release(ME);
#endif
#ifdef NO_PARITY
        verdict = EVEN | ODD;
#endif
        for (r : 0 .. RANKS - 1) { store(ME, FLAG(r), verdict) }
      :: else
      fi;
#ifndef NO_VERDICT_RESET
      store(ME, VERDICT(RANK), 0)
#endif
    :: else
    fi;
    verdict = 0; r = 0
  }
}

inline run_block() {
  if :: verdict != SKIP -> work() :: else fi;
  finish_round();
#ifdef WAIT_IN_KERNEL
  BLOCK > 0 || PEEK(ME, FLAG(RANK)) & AWAITED;
#endif
  atomic { release(ME); resident[RANK]-- }
}

active [RANKS] proctype stream() {  /* and the first block of its grid */
  byte verdict, value, r;
  bool late, aborted;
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
#ifdef CLEAR
      if :: clears[RANK] = true :: skip fi;
#endif
      for (r : 0 .. BLOCKS - 1) { store(ME, X(RANK, r), INPUT) }
      release(ME);  /* the end of the kernel before */
      forget();
      resident[RANK] = BLOCKS;
      second_may_start[RANK] = BLOCKS > 1
    }
#ifdef FAILURE
    read_abort();
#endif
#ifdef CLEAR
    if :: clears[RANK] -> clear() :: else fi;
#endif
    arrive();
    run_block();
    atomic {
      !resident[RANK] && memory[FLAG(RANK)] & AWAITED;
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
      if :: verdict != SKIP -> acquire(ME) :: else fi
#endif
    }
    run_block()
  od
}
#endif

#define FORCED (EVEN | ODD)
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
