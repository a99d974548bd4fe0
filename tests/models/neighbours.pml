/* A planned exchange (messages/pair_flags.py and kernels/copies.cu), for ROUNDS calls.

   Link l joins rank l to the next, so the ranks stand in a line, or with as many LINKS as RANKS in a ring. Each
   link carries a message to the next rank, and with BOTH_WAYS one back. Bit l of FAR says that its ranks are on
   different GPUs, and pull; otherwise the second to arrive copies. A copy must read the round's input, and a rank
   that has passed its waits must find what was sent, and overwrites its arrays.

   With FAILURE, rank VICTIM may stop before any round and the watchdog may fire at any time. Every other stream must
   reach its end, and no kernel that starts after the release may copy.

   A grid is one agent; last_to_arrive.pml has the hand-over between its blocks. */

#define DOG RANKS
#ifdef FAILURE
#define AGENTS (RANKS + 1)
#else
#define AGENTS RANKS
#endif
#ifdef BOTH_WAYS
#define WAYS 2
#else
#define WAYS 1
#endif
#define SENT(l, side) (2 * (WAYS * (l) + (side)))  /* side 0 of a link is rank l, and side 1 the next */
#define RECEIVED(l, side) (SENT(l, 1 - (side)) + 1)
#define ABORT (2 * WAYS * LINKS)
#define DATA (ABORT + 1)
#define DONE(l, side) (DATA + 2 * (l) + (side))
#define READY(l, side) (DONE(l, side) + 2 * LINKS)
#if FAR
#define WORDS (DATA + 4 * LINKS)
#else
#define WORDS (DATA + 2 * LINKS)
#endif
#define READS(p, a) ((p) != DOG)
#include "memory.pml"

#define LINK ((ME + RANKS - side) % RANKS)
#define HAS_LINK (LINK < LINKS)
#define IS_FAR (HAS_LINK && (FAR >> LINK) & 1)
#define SENDS(side) ((side) < WAYS)
#define EACH_SIDE for (side : 0 .. 1)

bit arrivals[LINKS];
bool failed, released;

inline forget() { d_step { for (w : 0 .. DATA - 1) { agents[ME].seen[w] = 0 }; value = 0 } }

inline prepare() {
  EACH_SIDE {
    if :: HAS_LINK && SENDS(side) -> store(ME, SENT(LINK, side), round) :: else fi;
    if :: HAS_LINK && SENDS(1 - side) -> store(ME, RECEIVED(LINK, side), 0) :: else fi
  }
}

/* A stream's write comes after a fence. */
inline open() {
  atomic {
#ifndef NO_DONE_CLEARED
    EACH_SIDE { if :: IS_FAR -> store(ME, DONE(LINK, side), 0) :: else fi }
#endif
#ifndef NO_READY_FENCE
    release(ME);
#endif
    EACH_SIDE { if :: IS_FAR -> store(ME, READY(LINK, 1 - side), 1) :: else fi }
  }
#ifndef NO_READY_WAIT
  atomic { EACH_SIDE { !IS_FAR || memory[READY(LINK, side)] } }
#endif
}

/* The abort word may be read at any time before the pairs are cleared; see last_to_arrive.pml. */
inline begin() {
  atomic {
    fence(ME);  /* the start of the kernel */
    late = released;
#if defined(FAILURE) && !defined(NO_GUARD)
    load(ME, ABORT, aborted)
#endif
  }
}

inline clear() {
#ifndef NO_FLAG_CLEARED
  EACH_SIDE {
    if
    :: IS_FAR -> store(ME, READY(LINK, side), 0)
    :: HAS_LINK && !IS_FAR -> store(ME, DONE(LINK, side), 0)
    :: else
    fi
  }
#else
  skip
#endif
}

inline arrive() {
  if
  :: HAS_LINK && !IS_FAR ->
#ifndef NO_CLEAR_FENCE
    release(ME);
#endif
#ifdef FIRST_COPIES
    runs[side] = !arrivals[LINK];
#else
    runs[side] = arrivals[LINK];
#endif
    arrivals[LINK] = !arrivals[LINK];
#ifndef NO_ARRIVAL_ACQUIRE
    acquire(ME)
#endif
  :: else -> runs[side] = HAS_LINK
  fi
}

inline copy(from) {
  if
  :: runs[side] && SENDS(from) && !(IS_FAR && from == side) ->
    assert(!late);
    load(ME, SENT(LINK, from), value);
    assert(value == round || failed);
    store(ME, RECEIVED(LINK, 1 - (from)), value)
  :: else
  fi
}

inline set_flags() {
#ifndef NO_DONE_FENCE
  release(ME);
#endif
  EACH_SIDE {
    if :: runs[side] -> store(ME, DONE(LINK, 1 - side), 1) :: else fi;
    if :: runs[side] && !IS_FAR -> store(ME, DONE(LINK, side), 1) :: else fi;
    runs[side] = false
  }
}

inline use() {
  acquire(ME);
  EACH_SIDE {
    if
    :: HAS_LINK && SENDS(1 - side) -> load(ME, RECEIVED(LINK, side), value); assert(value == round || failed)
    :: else
    fi
  }
  forget()
}

active [RANKS] proctype stream() {  /* and its kernel */
  byte round, side, value;
  bool runs[2], late, aborted;
  do
  :: round == ROUNDS -> break
#ifdef FAILURE
  :: round < ROUNDS && ME == VICTIM -> break
#endif
  :: atomic { round < ROUNDS -> round++; prepare(); release(ME); forget() }
#if FAR
    open();
#endif
    begin();
    if
    :: aborted
    :: atomic {
        !aborted;
        clear();
        if :: side = 0 :: side = 1 fi  /* the pairs' threads run in any order */
      }
      atomic { arrive(); side = 1 - side }
      atomic { arrive(); side = 0 }
      atomic { EACH_SIDE { copy(0); copy(1) }; forget(); late = false; set_flags() }
    fi;
    atomic { release(ME); late = false; aborted = false }  /* the end of the kernel */
    atomic {
#ifdef NO_SENDER_WAIT
      EACH_SIDE { !HAS_LINK || !SENDS(1 - side) || memory[DONE(LINK, side)] }
#else
      EACH_SIDE { !HAS_LINK || memory[DONE(LINK, side)] }
#endif
      use()
    }
  od
}

#ifdef FAILURE
#define FLAG(i) memory[DATA + (i) % (WORDS - DATA)]
#define FORCE(i) :: d_step { !FLAG(i) -> FLAG(i) = 1; released = true }

active proctype watchdog() {
  byte i;
  atomic { failed = true; store(DOG, ABORT, 1) }
#ifndef NO_ABORT_FENCE
  release(DOG);
#endif
#ifdef ONE_RELEASE
  for (i : 0 .. WORDS - DATA - 1) { FLAG(i) = 1 }
#else
end:
  do FORCE(0) FORCE(1) FORCE(2) FORCE(3) FORCE(4) FORCE(5) FORCE(6) FORCE(7) od  /* again and again */
#endif
}
#endif
