/* Messages from one rank to another (messages/outbox.py and inbox.py): whole, and in pieces.

   The sender starts MESSAGES sends of two units each, and overwrites an array as soon as its send is done. Its buffer
   has room for one message, and its reserve block for one unit. It copies on the program's stream or on its
   communication stream. The receiver posts any of its receives, perhaps only after a send is done, and waits for
   those before it posts more. It may refuse a message. It must read what was sent, nobody may be stuck, and all room
   must come back.

   Headers arrive in their order; ring.pml has the rest. A stream's operations are atomic and advance its counter. */

#define FOREGROUND 0
#define BACKGROUND 1
#define READER 2  /* the receiver's stream */
#define STREAMS 3
#define LATEST(s) (counts[s] * STREAMS + (s))
#define HAS_PASSED(mark) (counters[(mark) % STREAMS] >= (mark) / STREAMS)

#define UNITS 2
#define RESERVE UNITS  /* a cell; those before it are the buffer */
#define CONTENT(m, unit) (1 + UNITS * (m) + (unit))

mtype = { MESSAGE, PIECE, CLEAR, TAKEN, REFUSE };
mtype = { WAITING, CLEARED, DONE };
mtype = { FILL, COPY, READ, OVERWRITE };

/* Headers and operations alike have a kind, a message, a first cell, a first unit, a count of units, and a mark. */
chan to_receiver = [3 * MESSAGES] of { mtype, byte, byte, byte, byte, byte };
chan to_sender = [3 * MESSAGES] of { mtype, byte, byte, byte, byte, byte };
chan queued[STREAMS] = [4 * MESSAGES] of { mtype, byte, byte, byte, byte, byte };
byte cells[UNITS + 1], counters[STREAMS], counts[STREAMS];
bool is_filled[MESSAGES];
hidden byte kind, n, at, first, units, mark, i;  /* only within a step */

inline queue(s, what, message, where, from, many, when) {
  queued[s] ! what, message, where, from, many, when;
  counts[s]++
}

active [STREAMS] proctype stream() {
  byte operation, m, cell, start, count, after;
end:
  do
  :: atomic {
      queued[_pid] ? operation, m, cell, start, count, after;
      HAS_PASSED(after);
      d_step {
        if :: operation == FILL || operation == OVERWRITE -> is_filled[m] = operation == FILL :: else fi;
        for (i : 0 .. count - 1) {
          if
          :: operation == COPY -> cells[cell + i] = (is_filled[m] -> CONTENT(m, start + i) : 0)
          :: operation == READ -> assert(cells[cell + i] == CONTENT(m, start + i)); cells[cell + i] = 0
          fi
        }
        counters[_pid]++;
        operation = 0; m = 0; cell = 0; start = 0; count = 0; after = 0
      }
    }
  od
}

/* The sender */

typedef Send { mtype state; byte sent, after, copied };  /* `copied` is its last mark on the communication stream */
Send sends[MESSAGES];
byte started, finished;
bool is_untaken[UNITS + 1];
byte free_from[UNITS + 1];  /* the mark of the copy to a cell, and then that of its TAKEN */

#ifdef NO_DRAINING
#define IS_FREE(cell) (!is_untaken[cell])
#else
#define IS_FREE(cell) (!is_untaken[cell] && HAS_PASSED(free_from[cell]))
#endif
#define LEFT(m) (UNITS - sends[m].sent)
#define FITS(m) (IS_FREE(0) + IS_FREE(1) >= LEFT(m))
#define FIRST_FREE (IS_FREE(0) -> 0 : 1)
#define IS_UNSENT(m) (sends[m].state == WAITING || sends[m].state == CLEARED)
#ifdef UNMATCHED_PIECES
#define TAKES_RESERVE(m) true
#elif defined(NO_RESERVE)
#define TAKES_RESERVE(m) false
#else
#define TAKES_RESERVE(m) (sends[m].state == CLEARED)
#endif
#ifdef NO_INPUT_WAIT
#define MAY_COPY(m, s) IS_UNSENT(m)
#else
#define MAY_COPY(m, s) (IS_UNSENT(m) && ((s) == FOREGROUND || HAS_PASSED(sends[m].after)))
#endif

inline finish(m) {
#ifdef NO_COPY_WAIT
  sends[m].copied = 0;
#endif
  queue(FOREGROUND, OVERWRITE, m, 0, 0, 0, sends[m].copied);
  sends[m].state = DONE; sends[m].sent = 0; sends[m].after = 0; sends[m].copied = 0;
  finished++
}

inline copy_in(what, m, s, where, many) {
  at = where; units = many;
  queue(s, COPY, m, at, sends[m].sent, units, 0);
  to_receiver ! what, m, at, sends[m].sent, units, LATEST(s);
  for (i : at .. at + units - 1) { is_untaken[i] = true; free_from[i] = LATEST(s) }
  if :: s == BACKGROUND -> sends[m].copied = LATEST(s) :: else fi;
  sends[m].sent = sends[m].sent + units;
  if :: !LEFT(m) -> finish(m) :: else fi
}

inline read_answer() {
  to_sender ? kind, n, at, _, units, mark;
  if
  :: kind == TAKEN ->
    for (i : at .. at + units - 1) {
      is_untaken[i] = false;
#ifdef NO_OWN_MARK
      free_from[i] = mark
#else
      free_from[i] = (mark -> mark : free_from[i])
#endif
    }
  :: kind == REFUSE && IS_UNSENT(n) -> finish(n)
  :: kind == CLEAR && sends[n].state == WAITING -> sends[n].state = CLEARED
  :: else
  fi;
  skip
}

/* All that is left; a part of that, as when the free room is in several runs; or a piece in the reserve. */
#define PUSH(m, s) \
  :: d_step { MAY_COPY(m, s) && FITS(m) -> copy_in(PIECE, m, s, FIRST_FREE, LEFT(m)) } \
  :: d_step { MAY_COPY(m, s) && FITS(m) && LEFT(m) > 1 -> copy_in(PIECE, m, s, FIRST_FREE, 1) } \
  :: d_step { MAY_COPY(m, s) && !FITS(m) && TAKES_RESERVE(m) && IS_FREE(RESERVE) -> copy_in(PIECE, m, s, RESERVE, 1) }
#define ADVANCE(m) PUSH(m, FOREGROUND) PUSH(m, BACKGROUND)

active proctype sender() {
  do
  :: d_step {
      started < MESSAGES;
      queue(FOREGROUND, FILL, started, 0, 0, 0, 0);
      if
      :: FITS(started) -> copy_in(MESSAGE, started, FOREGROUND, 0, UNITS)
      :: else ->
        sends[started].state = WAITING; sends[started].after = LATEST(FOREGROUND);
        to_receiver ! MESSAGE, started, 0, 0, 0, 0
      fi;
      started++
    }
  :: d_step { len(to_sender) -> read_answer() }
  ADVANCE(0)
  ADVANCE(1)
#if MESSAGES > 2
  ADVANCE(2)
#endif
  :: finished == MESSAGES && IS_FREE(0) && IS_FREE(1) && IS_FREE(RESERVE) -> break
  od
}

/* The receiver */

#define ALL ((1 << MESSAGES) - 1)
#define HAS(set, m) ((set) >> (m) & 1)
byte come, posted, matched, over;  /* sets of messages */
byte missing[MESSAGES];
chan pieces[MESSAGES] = [UNITS] of { byte, byte, byte, byte };  /* first cell, first unit, count and mark */

inline read_header() {
  to_receiver ? kind, n, at, first, units, mark;
  if :: kind == MESSAGE -> come = come | 1 << n; missing[n] = UNITS :: else fi;
  if
#ifndef REFUSED_PIECE_KEPT
  :: HAS(over, n) -> to_sender ! TAKEN, 0, at, 0, units, 0
#endif
  :: !HAS(over, n) && units -> pieces[n] ! at, first, units, mark; missing[n] = missing[n] - units
  :: else
  fi
}

inline refuse(m) {
  to_sender ! REFUSE, m, 0, 0, 0, 0;
  do :: len(pieces[m]) -> pieces[m] ? at, _, units, _; to_sender ! TAKEN, 0, at, 0, units, 0 :: else -> break od;
  missing[m] = 0; matched = matched | 1 << m; over = over | 1 << m
}

inline match(m) {
  matched = matched | 1 << m;
#ifndef NO_CLEAR
  if :: missing[m] -> to_sender ! CLEAR, m, 0, 0, 0, 0 :: else fi
#endif
}

inline deliver(m) {
  do
  :: len(pieces[m]) ->
    pieces[m] ? at, first, units, mark;
#ifdef NO_SENDER_MARK
    mark = 0;
#endif
    queue(READER, READ, m, at, first, units, mark);
#ifdef NO_TAKEN_MARK
    to_sender ! TAKEN, 0, at, 0, units, 0
#else
    to_sender ! TAKEN, 0, at, 0, units, LATEST(READER)
#endif
  :: else -> break
  od;
  if :: !missing[m] -> over = over | 1 << m :: else fi
}

#define RECEIVE(m) \
  :: d_step { HAS(come & posted & ~matched, m) -> refuse(m) } \
  :: d_step { HAS(come & posted & ~matched, m) -> match(m) } \
  :: d_step { HAS(matched, m) && len(pieces[m]) -> deliver(m) }
#define POST(set) :: d_step { posted == over && (set) <= ALL && !((set) & over) -> posted = posted | (set) }

active proctype receiver() {
  atomic { if :: skip :: skip; finished fi }
  do
  POST(4) POST(2) POST(1) POST(3) POST(5) POST(6) POST(7)  /* the last first, which finds faults soonest */
  :: d_step { over != ALL && len(to_receiver) -> read_header() }
  RECEIVE(0)
  RECEIVE(1)
#if MESSAGES > 2
  RECEIVE(2)
#endif
  :: over == ALL -> break
  od;
end:
  do :: d_step { len(to_receiver) -> read_header() } od
}
