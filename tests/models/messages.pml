/* Messages from one rank to another (transport/outbox.py and inbox.py): parked, in pieces and in place.

   The sender starts MESSAGES sends of two units each, and overwrites an array as soon as its send is done. Its buffer
   has room for one message, and its block for pieces has room for one unit. The receiver takes the messages one by
   one in any order, perhaps only after a send is done, and may refuse a message or decline an offer. It must read
   what was sent, nobody may be stuck, and all room must come back.

   A note reaches its ring at any time after it is posted, and at the latest at a fence; ring.pml has the rest.
   Each rank has one stream, whose operations are atomic and advance its clock. */

#define SENDER 0
#define RECEIVER 1
#define UNITS 2
#define BUFFER MESSAGES  /* places; those before it are the arrays */
#define PIECES (MESSAGES + 1)
#define CONTENT(m, unit) (1 + UNITS * (m) + (unit))

mtype = { MESSAGE, OFFER, PIECE, WITHDRAW, CLAIM, CLEAR, TAKEN, REFUSE };
mtype = { WAITING, CLEARED, OFFERED, WITHDRAWING, CLAIMED, DONE };
mtype = { FILL, PARK, READ, OVERWRITE };

/* Notes and operations alike have a kind, a message, a place, a first unit, a count of units, and a mark. */
chan posted[2] = [4 * MESSAGES] of { mtype, byte, byte, byte, byte, byte };
chan ring[2] = [4 * MESSAGES] of { mtype, byte, byte, byte, byte, byte };
chan queued[2] = [4 * MESSAGES] of { mtype, byte, byte, byte, byte, byte };
byte cells[UNITS * (MESSAGES + 2)], clock[2], ticks[2];
hidden byte kind, n, at, first, units, mark, i;  /* only within a step */

inline post(rank, what, message, where, from, many, when) { posted[rank] ! what, message, where, from, many, when }
inline answer(what, message, where, when) { post(RECEIVER, what, message, where, 0, 0, when) }
inline pass_on(rank) { posted[rank] ? kind, n, at, first, units, mark; ring[rank] ! kind, n, at, first, units, mark }
inline fence(rank) { do :: len(posted[rank]) -> pass_on(rank) :: else -> break od; skip }

inline queue(rank, what, message, where, from, many, when) {
  queued[rank] ! what, message, where, from, many, when;
  ticks[rank]++
}

active [2] proctype memory() {
end:
  do :: d_step { len(posted[_pid]) -> pass_on(_pid) } od
}

active [2] proctype stream() {
  byte operation, m, place, start, count, after;
end:
  do
  :: atomic {
      queued[_pid % 2] ? operation, m, place, start, count, after;
      clock[1 - _pid % 2] >= after;
      d_step {
        for (i : 0 .. count - 1) {
          if
          :: operation == FILL -> cells[UNITS * m + i] = CONTENT(m, i)
          :: operation == OVERWRITE -> cells[UNITS * m + i] = 0
          :: operation == PARK -> cells[UNITS * place + i] = cells[UNITS * m + start + i]
          :: operation == READ -> assert(cells[UNITS * place + i] == CONTENT(m, start + i))
          fi
        }
        clock[_pid % 2]++;
        operation = 0; m = 0; place = 0; start = 0; count = 0; after = 0
      }
    }
  od
}

/* The sender */

mtype state[MESSAGES];
byte sent[MESSAGES], started, finished;
bool is_used[2], is_draining[2];  /* the buffer, and the block for pieces */
byte drained_at[2];

#ifdef NO_DRAINING
#define HAS_DRAINED(place) is_draining[(place) - BUFFER]
#else
#define HAS_DRAINED(place) (is_draining[(place) - BUFFER] && clock[RECEIVER] >= drained_at[(place) - BUFFER])
#endif
#define HAS_ROOM(place) (!is_used[(place) - BUFFER] || HAS_DRAINED(place))
#ifdef UNMATCHED_PIECES
#define TAKES_PIECES(m) (state[m] == CLEARED || state[m] == WAITING)
#elif defined(NO_PIECES)
#define TAKES_PIECES(m) false
#else
#define TAKES_PIECES(m) (state[m] == CLEARED)
#endif

inline finish(m, when) {
  state[m] = DONE;
  finished++;
#ifdef NO_TAKEN_MARK
  queue(SENDER, OVERWRITE, m, 0, 0, UNITS, 0)
#else
  queue(SENDER, OVERWRITE, m, 0, 0, UNITS, when)
#endif
}

inline park(what, m, place, count) {
  is_used[place - BUFFER] = true; is_draining[place - BUFFER] = false; drained_at[place - BUFFER] = 0;
  queue(SENDER, PARK, m, place, sent[m], count, 0);
  post(SENDER, what, m, place, sent[m], count, ticks[SENDER]);
  sent[m] = sent[m] + count;
  if :: sent[m] == UNITS -> finish(m, 0) :: else fi
}

inline read_answers() {
  do
  :: len(ring[RECEIVER]) ->
    ring[RECEIVER] ? kind, n, at, first, units, mark;
    if
    :: kind == TAKEN && at >= BUFFER -> is_draining[at - BUFFER] = true; drained_at[at - BUFFER] = mark
    :: kind == TAKEN && at < BUFFER && state[n] != DONE -> finish(n, mark)
    :: kind == REFUSE && state[n] != DONE -> finish(n, 0)
#ifdef CLAIM_IS_FINAL
    :: kind == CLEAR && state[n] != DONE && state[n] != CLAIMED -> state[n] = CLEARED
#else
    :: kind == CLEAR && state[n] != DONE -> state[n] = CLEARED
#endif
#ifndef CLAIM_IGNORED
    :: kind == CLAIM && (state[n] == OFFERED || state[n] == WITHDRAWING) -> state[n] = CLAIMED
#endif
    :: else
    fi
  :: else -> break
  od;
  skip
}

inline withdraw(m) {
  d_step {
    post(SENDER, WITHDRAW, m, 0, 0, 0, 0);
#ifndef NO_WITHDRAW_FENCE
    fence(SENDER);
#endif
    state[m] = WITHDRAWING
  }
  d_step { read_answers(); if :: state[m] == WITHDRAWING -> state[m] = WAITING :: else fi }
}

#define IS_UNSENT(m) (state[m] == WAITING || state[m] == CLEARED)
#ifdef NO_WITHDRAWAL
#define WITHDRAWS(m) false
#else
#define WITHDRAWS(m) (state[m] == OFFERED)
#endif
#define ADVANCE(m) \
  :: d_step { IS_UNSENT(m) && HAS_ROOM(BUFFER) -> left = UNITS - sent[m]; park(PIECE, m, BUFFER, left); left = 0 } \
  :: d_step { TAKES_PIECES(m) && !HAS_ROOM(BUFFER) && HAS_ROOM(PIECES) -> park(PIECE, m, PIECES, 1) } \
  :: WITHDRAWS(m) -> withdraw(m)

active proctype sender() {
  byte left;
  do
  :: atomic {
      started < MESSAGES;
      queue(SENDER, FILL, started, 0, 0, UNITS, 0);
      if
      :: state[started] = OFFERED; post(SENDER, OFFER, started, started, 0, UNITS, ticks[SENDER])
      :: HAS_ROOM(BUFFER) -> park(MESSAGE, started, BUFFER, UNITS)
      :: !HAS_ROOM(BUFFER) -> state[started] = WAITING; post(SENDER, MESSAGE, started, 0, 0, 0, 0)
      fi;
      started++
    }
  :: d_step { len(ring[RECEIVER]) -> read_answers() }
  ADVANCE(0)
  ADVANCE(1)
#if MESSAGES > 2
  ADVANCE(2)
#endif
  :: finished == MESSAGES && HAS_ROOM(BUFFER) && HAS_ROOM(PIECES) -> break
  od
}

/* The receiver */

typedef Arrival { bool has_come, is_matched, is_over; mtype offer; byte missing };
Arrival arrivals[MESSAGES];
chan pieces[MESSAGES] = [UNITS] of { byte, byte, byte, byte };  /* place, first unit, count and mark */

inline decline(m) {
  pieces[m] ? _, _, _, _;
  arrivals[m].offer = 0; arrivals[m].missing = UNITS;
#ifndef NO_SECOND_CLEAR
  if :: arrivals[m].is_matched -> answer(CLEAR, m, 0, 0) :: else fi
#endif
}

inline read_notes() {
  do
  :: len(ring[SENDER]) ->
    ring[SENDER] ? kind, n, at, first, units, mark;
    if
    :: kind == MESSAGE || kind == OFFER ->
      arrivals[n].has_come = true; arrivals[n].missing = UNITS - units;
      arrivals[n].offer = (kind == OFFER -> OFFERED : 0);
      if :: units -> pieces[n] ! at, first, units, mark :: else fi
#ifndef REFUSED_PIECE_KEPT
    :: kind == PIECE && arrivals[n].is_over -> answer(TAKEN, n, at, 0)
#endif
    :: kind == PIECE && !arrivals[n].is_over ->
      pieces[n] ! at, first, units, mark;
      arrivals[n].missing = arrivals[n].missing - units
    :: kind == WITHDRAW && arrivals[n].offer -> decline(n)
    :: else
    fi
  :: else -> break
  od;
  skip
}

inline refuse(m) {
  answer(REFUSE, m, 0, 0);
  do
  :: len(pieces[m]) -> pieces[m] ? at, _, _, _; if :: !arrivals[m].offer -> answer(TAKEN, m, at, 0) :: else fi
  :: else -> break
  od;
  arrivals[m].offer = 0; arrivals[m].is_over = true
}

inline deliver(m) {
  do
  :: len(pieces[m]) ->
    pieces[m] ? at, first, units, mark;
#ifdef NO_SENDER_MARK
    mark = 0;
#endif
    queue(RECEIVER, READ, m, at, first, units, mark);
    answer(TAKEN, m, at, ticks[RECEIVER])
  :: else -> break
  od;
  if :: !arrivals[m].missing -> arrivals[m].offer = 0; arrivals[m].is_over = true :: else fi
}

inline claim(m) {
  d_step {
    answer(CLAIM, m, 0, 0);
#ifndef NO_CLAIM_FENCE
    fence(RECEIVER);
#endif
    arrivals[m].offer = CLAIMED
  }
#ifndef NO_SECOND_LOOK
  d_step { read_notes() }
#endif
  d_step { deliver(m) }
}

#define CHOOSE(other) :: other < MESSAGES && !arrivals[other % MESSAGES].is_over -> m = other
#define IS_NEW (arrivals[m].has_come && !arrivals[m].is_matched)
#define IS_OFFERED (arrivals[m].is_matched && arrivals[m].offer == OFFERED)

active proctype receiver() {
  byte m, received;
  atomic { if :: skip :: skip; finished fi }
  for (received : 1 .. MESSAGES) {
    atomic { if CHOOSE(0) CHOOSE(1) CHOOSE(2) fi }
    do
    :: d_step { !arrivals[m].is_over && len(ring[SENDER]) -> read_notes() }
    :: d_step { IS_NEW -> arrivals[m].is_matched = true; refuse(m) }
    :: d_step {
        IS_NEW;
        arrivals[m].is_matched = true;
        if :: arrivals[m].missing -> answer(CLEAR, m, 0, 0) :: else fi
      }
    :: d_step { IS_OFFERED -> decline(m) }
    :: IS_OFFERED -> claim(m)
    :: d_step { arrivals[m].is_matched && !arrivals[m].offer && len(pieces[m]) -> deliver(m) }
    :: arrivals[m].is_over -> break
    od
  }
end:
  do :: d_step { len(ring[SENDER]) -> read_notes() } od
}
