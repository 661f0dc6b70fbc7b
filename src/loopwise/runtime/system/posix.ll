; The pool's threads, on Linux and macOS. Neither takes over 64 bytes for a mutex or a condition.

declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)
declare i32 @sched_yield()

define internal void @thread.prepare(ptr %mutex, ptr %condition) {
  call i32 @pthread_mutex_init(ptr %mutex, ptr null)
  call i32 @pthread_cond_init(ptr %condition, ptr null)
  ret void
}

define internal void @thread.start(ptr %function, ptr %argument) {
  %thread = alloca ptr
  call i32 @pthread_create(ptr %thread, ptr null, ptr %function, ptr %argument)
  ret void
}

define internal void @thread.yield() {
  call i32 @sched_yield()
  ret void
}

; Waits for `thread.wake_all`, and is counted in `asleep` meanwhile.
define internal void @thread.sleep(ptr %mutex, ptr %condition, ptr %asleep) {
  call i32 @pthread_mutex_lock(ptr %mutex)
  atomicrmw add ptr %asleep, i64 1 seq_cst
  call i32 @pthread_cond_wait(ptr %condition, ptr %mutex)
  atomicrmw sub ptr %asleep, i64 1 seq_cst
  call i32 @pthread_mutex_unlock(ptr %mutex)
  ret void
}

define internal void @thread.wake_all(ptr %mutex, ptr %condition) {
  call i32 @pthread_mutex_lock(ptr %mutex)
  call i32 @pthread_cond_broadcast(ptr %condition)
  call i32 @pthread_mutex_unlock(ptr %mutex)
  ret void
}
