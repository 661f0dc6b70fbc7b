; One pool of threads for the process. A job is a kernel cut into parts. Its caller takes parts from
; the front and workers take them from the back, so nobody waits for a thread that is still asleep.

%Pool = type {
  i64,        ; 0: 1 while a caller owns the pool
  i64,        ; 1: the parts left: the first in the low half, one past the last in the high half
  i64,        ; 2: parts finished
  ptr,        ; 3: the kernel
  ptr,        ; 4: its words
  i64,        ; 5: parts in all
  i64,        ; 6: how many workers may help
  i64,        ; 7: workers started
  i64,        ; 8: workers asleep
  [16 x i64], ; 9: the system's mutex
  [16 x i64], ; 10: the system's condition variable
  i64         ; 11: the caller's floating-point mode
}
@pool = internal global %Pool zeroinitializer, align 64

$thread_functions
$float_mode

; At the start, and in the child of a fork, which has none of the workers.
define void @loopwise_reset_pool() {
  store %Pool zeroinitializer, ptr @pool
  call void @thread.prepare(ptr getelementptr (%Pool, ptr @pool, i32 0, i32 9), ptr getelementptr (%Pool, ptr @pool, i32 0, i32 10))
  ret void
}

; Runs one part, if any is left, in the floating-point mode of the job's caller.
define internal i1 @take_part(i1 %from_front) {
start:
  %left_at = getelementptr %Pool, ptr @pool, i32 0, i32 1
  br label %try
try:
  %left = load atomic i64, ptr %left_at seq_cst, align 8
  %first = and i64 %left, 4294967295
  %end = lshr i64 %left, 32
  %any = icmp ult i64 %first, %end
  br i1 %any, label %claim, label %none
claim:
  %change = select i1 %from_front, i64 1, i64 -4294967296
  %rest = add i64 %left, %change
  %swap = cmpxchg ptr %left_at, i64 %left, i64 %rest acq_rel monotonic
  %won = extractvalue { i64, i1 } %swap, 1
  br i1 %won, label %run, label %try
run:  ; The job cannot end, or change, before this part has.
  %last = sub i64 %end, 1
  %part = select i1 %from_front, i64 %first, i64 %last
  %kernel = load ptr, ptr getelementptr (%Pool, ptr @pool, i32 0, i32 3)
  %words = load ptr, ptr getelementptr (%Pool, ptr @pool, i32 0, i32 4)
  %parts = load i64, ptr getelementptr (%Pool, ptr @pool, i32 0, i32 5)
  %mode = load i64, ptr getelementptr (%Pool, ptr @pool, i32 0, i32 11)
  call void @mode.set(i64 %mode)
  call i32 %kernel(ptr %words, i64 %part, i64 %parts)
  atomicrmw add ptr getelementptr (%Pool, ptr @pool, i32 0, i32 2), i64 1 release
  ret i1 true
none:
  ret i1 false
}

; Looks for parts for some hundreds of microseconds after the last one, and then sleeps.
define internal ptr @work(ptr %argument) {
start:
  %number = ptrtoint ptr %argument to i64
  %mutex = getelementptr %Pool, ptr @pool, i32 0, i32 9
  %asleep_at = getelementptr %Pool, ptr @pool, i32 0, i32 8
  br label %look
look:
  %misses = phi i64 [0, %start], [0, %help], [%more, %wait], [0, %sleep]
  %helpers = load atomic i64, ptr getelementptr (%Pool, ptr @pool, i32 0, i32 6) monotonic, align 8
  %is_wanted = icmp ult i64 %number, %helpers
  br i1 %is_wanted, label %help, label %sleep
help:
  %took = call i1 @take_part(i1 false)
  br i1 %took, label %look, label %wait
wait:
  call void @thread.yield()
  %more = add i64 %misses, 1
  %is_patient = icmp ult i64 %more, 2000
  br i1 %is_patient, label %look, label %sleep
sleep:  ; A job that comes just now does without this worker. The next one wakes it.
  call void @thread.sleep(ptr %mutex, ptr getelementptr (%Pool, ptr @pool, i32 0, i32 10), ptr %asleep_at)
  br label %look
}

define internal void @summon(i64 %helpers) {
start:
  %started_at = getelementptr %Pool, ptr @pool, i32 0, i32 7
  %asleep_at = getelementptr %Pool, ptr @pool, i32 0, i32 8
  %mutex = getelementptr %Pool, ptr @pool, i32 0, i32 9
  br label %count
count:
  %started = load i64, ptr %started_at
  %too_few = icmp ult i64 %started, %helpers
  br i1 %too_few, label %create, label %check
create:  ; If the system refuses a thread, the others take its share.
  %number = inttoptr i64 %started to ptr
  call void @thread.start(ptr @work, ptr %number)
  %one_more = add i64 %started, 1
  store i64 %one_more, ptr %started_at
  br label %count
check:
  %asleep = load atomic i64, ptr %asleep_at seq_cst, align 8
  %awake = sub i64 %started, %asleep
  %is_enough = icmp uge i64 %awake, %helpers
  br i1 %is_enough, label %done, label %wake
wake:
  call void @thread.wake_all(ptr %mutex, ptr getelementptr (%Pool, ptr @pool, i32 0, i32 10))
  br label %done
done:
  ret void
}

; Runs `kernel` on up to `threads` threads. While another run has the pool, this one works alone.
define void @loopwise_parallel(ptr %kernel, ptr %words, i64 %threads) {
start:
  %is_shared = icmp sgt i64 %threads, 1
  br i1 %is_shared, label %acquire, label %alone
acquire:
  %was_owned = atomicrmw xchg ptr @pool, i64 1 acquire
  %is_ours = icmp eq i64 %was_owned, 0
  br i1 %is_ours, label %post, label %alone
alone:
  call i32 %kernel(ptr %words, i64 0, i64 1)
  ret void
post:
  %helpers = sub i64 %threads, 1
  %parts = mul i64 %threads, $parts_per_thread
  %finished_at = getelementptr %Pool, ptr @pool, i32 0, i32 2
  store atomic i64 0, ptr %finished_at monotonic, align 8
  store ptr %kernel, ptr getelementptr (%Pool, ptr @pool, i32 0, i32 3)
  store ptr %words, ptr getelementptr (%Pool, ptr @pool, i32 0, i32 4)
  store i64 %parts, ptr getelementptr (%Pool, ptr @pool, i32 0, i32 5)
  %mode = call i64 @mode.get()
  store i64 %mode, ptr getelementptr (%Pool, ptr @pool, i32 0, i32 11)
  store atomic i64 %helpers, ptr getelementptr (%Pool, ptr @pool, i32 0, i32 6) monotonic, align 8
  %all = shl i64 %parts, 32
  store atomic i64 %all, ptr getelementptr (%Pool, ptr @pool, i32 0, i32 1) seq_cst, align 8
  call void @summon(i64 %helpers)
  br label %share
share:
  %took = call i1 @take_part(i1 true)
  br i1 %took, label %share, label %join
join:
  %finished = load atomic i64, ptr %finished_at acquire, align 8
  %is_done = icmp eq i64 %finished, %parts
  br i1 %is_done, label %release, label %wait
wait:
  call void @thread.yield()
  br label %join
release:
  store atomic i64 0, ptr @pool release, align 8
  ret void
}
