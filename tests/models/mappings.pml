/* The end of a grant (sharing/mappings.py, and `_queued_work` in collectives/runner.py).

   Rank 0 has granted an array, and the others have mapped it. Each of CALLS calls may name it, and the peers then
   queue a kernel on it. The owner leaves a call as soon as all have posted, as when kernels wait for each other. Its
   progress thread withdraws the grant at any time. No peer may queue or run a kernel on what it has unmapped, and the
   owner must get its memory back.

   Each step is one that Python takes whole, and memory is in order; claims.pml has the fences. */

#define CALLS 2
#define OWNER 0

bool is_granted = true, is_named, is_postponed, is_locked, is_revoked;
bool names[CALLS + 1];  /* the owner's records */
byte steps[RANKS], latest[RANKS], counters[RANKS];
bool is_in_call[RANKS], is_forgotten[RANKS], is_unmapped[RANKS];

#define HAVE_ALL_POSTED(r) (steps[0] >= steps[r] && steps[1] >= steps[r] && steps[RANKS - 1] >= steps[r])

inline lock() { atomic { !is_locked; is_locked = true } }
inline revoke() { d_step { is_postponed = false; is_revoked = true } }

active proctype owner() {
  do
  :: steps[OWNER] < CALLS ->
    if
#ifdef NAMED_LATE
    :: names[steps[OWNER] + 1] = is_granted; is_named = true
#else
    :: is_named = true; names[steps[OWNER] + 1] = is_granted
#endif
    :: skip
    fi;
    steps[OWNER]++;
    HAVE_ALL_POSTED(OWNER);
    is_named = false;
    if
    :: is_postponed -> lock(); if :: is_postponed -> revoke() :: else fi; is_locked = false
    :: else
    fi
  :: else -> break
  od
}

active proctype withdraw() {
  lock();
  is_granted = false;
#ifdef NOT_POSTPONED
  revoke();
#elif defined(POSTPONED_LATE)
  if :: is_named -> is_postponed = true :: else -> revoke() fi;
#else
  is_postponed = true;
  if :: !is_named -> revoke() :: else fi;
#endif
  is_locked = false;
  is_unmapped[1] && is_unmapped[RANKS - 1]
}

#define ME (1 + _pid % (RANKS - 1))

active [RANKS - 1] proctype peer() {
  do
  :: steps[ME] < CALLS ->
    is_in_call[ME] = true;
    steps[ME]++;
    HAVE_ALL_POSTED(ME);
    if :: d_step { names[steps[ME]] -> assert(!is_forgotten[ME]); latest[ME]++ } :: !names[steps[ME]] fi;
    is_in_call[ME] = false
  :: else -> break
  od
}

active [RANKS - 1] proctype stream() {
end:
  do :: d_step { counters[ME] < latest[ME] -> assert(!is_unmapped[ME]); counters[ME]++ } od
}

active [RANKS - 1] proctype unmap() {
  byte mark;
  is_revoked;
#ifdef MARK_FIRST
  mark = latest[ME];
#endif
#ifndef NO_CALL_CHECK
  do
  :: !is_in_call[ME] -> break
  :: is_in_call[ME] -> if :: !HAVE_ALL_POSTED(ME) -> break :: !is_in_call[ME] fi
  od;
#endif
#ifndef MARK_FIRST
  mark = latest[ME];
#endif
  is_forgotten[ME] = true;
#ifndef NO_WORK_WAIT
  counters[ME] >= mark;
#endif
  is_unmapped[ME] = true
}
