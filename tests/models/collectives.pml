/* Ordinary collectives on GPUs (collectives/executors.py, one_shot.py and started.py, transport/counters.py), for CALLS calls.

   A rank has a thread for each of its GROUPS, so ranks come to the Groups' calls in any order. All of a rank's streams
   feed one hardware queue, in which a wait holds up all that is behind it; with OWN_QUEUES each stream has its own.
   Each call takes any of the ALGORITHMS. Rank STARTER starts its calls: each step goes on the program's stream or on the
   communication stream, and it need not wait for a call before the next. A thread that lets marks pass before it
   takes a step is one of the interleavings.

   The program fills a call's arrays before it and overwrites them after it. A kernel must find all that it touches
   between the two, or its call's data in the one-shot slots, and nobody may be stuck.

   With several Groups the GPUs go as far as they can before any thread goes on. That hides no deadlock, since a queue
   gets as far in the end at any pace. Nor does it hide a wrong read that one Group alone would show.

   Operations are atomic, and memory is in order; control.pml has the fences of a post. */

#define EXECUTORS 1  /* every rank executes, on every rank's arrays */
#define SOLE 2  /* rank 0 does */
#define ONE_SHOT 4
#ifndef ALGORITHMS
#define ALGORITHMS (EXECUTORS | SOLE | ONE_SHOT)
#endif

#define HOME 0
#ifdef STARTER
#define STREAMS 2
#define STARTS (_pid % RANKS == STARTER)
#else
#define STREAMS 1
#define STARTS false
#endif
#define MEMBERS (GROUPS * RANKS)
#define WORDS (MEMBERS * STREAMS)  /* a counter for each stream */
#define PEER(member, r) ((member) / RANKS * RANKS + (r))
#define WORD(s) (_pid * STREAMS + (s))
#define MARK_OF(word, count) ((count) * WORDS + (word))
#define LATEST(s) MARK_OF(WORD(s), counts[WORD(s)])
#define NEXT(s) (LATEST(s) + WORDS)
#define HAS_PASSED(mark) (counters[(mark) % WORDS] >= (mark) / WORDS)
#ifdef OWN_QUEUES
#define QUEUES WORDS
#define QUEUE(s) WORD(s)
#else
#define QUEUES RANKS
#define QUEUE(s) (_pid % RANKS)
#endif

#ifdef ONE_RECORD
#define RECORD(member) (member)
#else
#define RECORD(member) (call % 2 * MEMBERS + (member))
#endif
#define ALL(test) (test(PEER(_pid, 0)) && test(PEER(_pid, 1)) && test(PEER(_pid, RANKS - 1)))
#define HAS_POSTED(member) (tags[RECORD(member)] == call)
#define EXECUTES(member) (algorithm != SOLE || (member) % RANKS == 0)
#define HAS_ANSWERED(member) (!EXECUTES(member) || answers[RECORD(member)])

mtype = { FILL, OVERWRITE, WAIT, MARK, COPY, KERNEL, PULL };

/* An operation has a kind, its stream's word, and a call and a slot, or the mark that it waits for. */
chan queued[QUEUES] = [(2 * RANKS + 5) * CALLS * WORDS / QUEUES] of { mtype, byte, byte, bit };
byte counters[WORDS], counts[WORDS];
byte tags[2 * MEMBERS], marks[2 * MEMBERS], answers[2 * MEMBERS];
byte filled[MEMBERS];  /* a bit for each call */
byte slots[2 * MEMBERS];
byte chosen[GROUPS], chosen_for[GROUPS];  /* the algorithm of a Group's latest call, and that call */
hidden byte operation, word, number, at, i, unseen;  /* only within a step */

#define CAN_GO_ON(queue) (len(queue) && !(queue ? [WAIT, _, _, _]))
#if GROUPS > 1
#define IS_STILL(q) (!CAN_GO_ON(queued[(q) % QUEUES]))
#define IN_TURN (IS_STILL(0) && IS_STILL(1) && IS_STILL(2) && IS_STILL(3))
#else
#define IN_TURN true
#endif

inline wait(s, mark) {
  if :: (mark) % WORDS != WORD(s) && !HAS_PASSED(mark) -> queued[QUEUE(s)] ! WAIT, WORD(s), mark, 0 :: else fi
}

inline advance(s, what) { queued[QUEUE(s)] ! what, WORD(s), call, slot; counts[WORD(s)]++ }

inline work(what) { advance(stream, what); last = LATEST(stream) }

inline enter() {
  if :: stream = HOME :: STARTS -> stream = 1 fi;
#ifndef NO_INPUT_WAIT
  wait(stream, after);
#endif
#ifndef NO_ORDER
  wait(stream, last);
#endif
  skip
}

inline post(mark) {
  marks[RECORD(_pid)] = mark;
#ifndef ANSWER_KEPT
  answers[RECORD(_pid)] = 0;
#endif
  tags[RECORD(_pid)] = call
}

/* With WAIT_AHEAD nobody meets: a EXECUTORS call has three marks, so a rank knows which its peers will give. */
#ifdef WAIT_AHEAD
#define MEET(test) true
#define POSTED_MARK(member) MARK_OF(member, 3 * call - 2)
#define ANSWER(member) MARK_OF(member, 3 * call - 1)
#else
#define MEET(test) ALL(test)
#define POSTED_MARK(member) marks[RECORD(member)]
#define ANSWER(member) answers[RECORD(member)]
#endif
#define GROUP (_pid / RANKS)
#define CHOOSE(each) :: ALGORITHMS & (each) -> chosen[GROUP] = each

inline begin() {
  if
  :: chosen_for[GROUP] < call -> chosen_for[GROUP] = call; if CHOOSE(EXECUTORS) CHOOSE(SOLE) CHOOSE(ONE_SHOT) fi
  :: else
  fi;
  algorithm = chosen[GROUP];
  queued[QUEUE(HOME)] ! FILL, WORD(HOME), call, 0;
  if :: STARTS -> advance(HOME, MARK); after = LATEST(HOME) :: else fi
}

inline offer() {
  enter();
  if :: algorithm == ONE_SHOT -> work(COPY) :: algorithm == SOLE && EXECUTES(_pid) :: else -> work(MARK) fi
}

inline hand_back() {
  if
  :: true ->
#ifndef NO_RESULT_WAIT
    wait(HOME, last);
#endif
    queued[QUEUE(HOME)] ! OVERWRITE, WORD(HOME), call, 0
  :: STARTS
  fi;
#ifndef ONE_SLOT
  slot = slot ^ (algorithm == ONE_SHOT);
#endif
  call++; algorithm = 0; stream = HOME; after = 0
}

/* A post or an answer is one step with the work that it tells of: a later one looks like a slower peer. */
active [MEMBERS] proctype thread() {
  byte call = 1, algorithm, stream, after, last;
  bit slot;
  do
#ifdef EARLY_POST
  :: atomic { IN_TURN && call <= CALLS -> begin(); post(NEXT(HOME)) }
    atomic { IN_TURN -> offer() }
#else
  :: atomic { IN_TURN && call <= CALLS -> begin(); offer(); post(last); stream = HOME }
#endif
    if
    :: atomic {
        IN_TURN && MEET(HAS_POSTED) && EXECUTES(_pid);
        enter();
#ifndef NO_MARK_WAIT
        d_step { for (i : 0 .. RANKS - 1) { wait(stream, POSTED_MARK(PEER(_pid, i))) }; skip }
#endif
      }
#ifdef EARLY_ANSWER
      answers[RECORD(_pid)] = NEXT(stream);
#endif
      atomic {
        IN_TURN;
        work((algorithm == ONE_SHOT -> PULL : KERNEL)); answers[RECORD(_pid)] = last; stream = HOME;
        if :: algorithm != EXECUTORS -> hand_back() :: else fi
      }
    :: MEET(HAS_POSTED) && !EXECUTES(_pid)
    fi;
    atomic {
      if
      :: !algorithm
      :: algorithm && IN_TURN && MEET(HAS_ANSWERED) ->
        enter();
        d_step {
#ifndef NO_ANSWER_WAIT
          for (i : 0 .. RANKS - 1) { if :: EXECUTES(i) -> wait(stream, ANSWER(PEER(_pid, i))) :: else fi }
#endif
          work(MARK)
        }
        hand_back()
      fi
    }
  :: call > CALLS -> break
  od
}

#define OWNER (word / STREAMS)
#define IS_FILLED(member) (filled[member] >> number & 1)

inline execute() {
  if
  :: operation == FILL || operation == OVERWRITE -> filled[OWNER] = filled[OWNER] ^ 1 << number
  :: operation == COPY -> assert(IS_FILLED(OWNER)); slots[2 * OWNER + at] = number
  :: operation == KERNEL -> for (i : 0 .. RANKS - 1) { assert(IS_FILLED(PEER(OWNER, i))) }
  :: operation == PULL ->
    assert(IS_FILLED(OWNER));
    for (i : 0 .. RANKS - 1) { assert(slots[2 * PEER(OWNER, i) + at] == number) }
  :: else
  fi;
  if :: operation != FILL && operation != OVERWRITE -> counters[word]++ :: else fi
}

/* A wait leaves its queue as soon as its mark has passed. */
inline drop_waits() {
  for (i : 0 .. QUEUES - 1) {
    unseen = len(queued[i]);
    do
    :: unseen ->
      queued[i] ? operation, word, number, at; unseen--;
      if :: operation != WAIT || !HAS_PASSED(number) -> queued[i] ! operation, word, number, at :: else fi
    :: else -> break
    od
  }
}

#define OWN_QUEUE queued[_pid - MEMBERS]

/* A fill is one step with what follows it, and an overwrite with what precedes it, which hides no fault. */
active [QUEUES] proctype hardware() {
  do
  :: d_step {
      CAN_GO_ON(OWN_QUEUE);
      do
      :: OWN_QUEUE ? operation, word, number, at;
        execute();
        if :: CAN_GO_ON(OWN_QUEUE) && (operation == FILL || OWN_QUEUE ? [OVERWRITE, _, _, _]) :: else -> break fi
      od;
      drop_waits(); skip
    }
  :: timeout && !len(OWN_QUEUE) -> break
  od
}
