; The pool's threads, on Windows. posix.ll has the same functions.

declare ptr @CreateThread(ptr, i64, ptr, ptr, i32, ptr)
declare i32 @CloseHandle(ptr)
declare i32 @SwitchToThread()
declare void @InitializeSRWLock(ptr)
declare void @AcquireSRWLockExclusive(ptr)
declare void @ReleaseSRWLockExclusive(ptr)
declare void @InitializeConditionVariable(ptr)
declare i32 @SleepConditionVariableSRW(ptr, ptr, i32, i32)
declare void @WakeAllConditionVariable(ptr)

define internal void @thread.prepare(ptr %mutex, ptr %condition) {
  call void @InitializeSRWLock(ptr %mutex)
  call void @InitializeConditionVariable(ptr %condition)
  ret void
}

define internal void @thread.start(ptr %function, ptr %argument) {
  %thread = call ptr @CreateThread(ptr null, i64 0, ptr %function, ptr %argument, i32 0, ptr null)
  %is_started = icmp ne ptr %thread, null
  br i1 %is_started, label %close, label %done
close:
  call i32 @CloseHandle(ptr %thread)
  br label %done
done:
  ret void
}

define internal void @thread.yield() {
  call i32 @SwitchToThread()
  ret void
}

define internal void @thread.sleep(ptr %mutex, ptr %condition, ptr %asleep) {
  call void @AcquireSRWLockExclusive(ptr %mutex)
  atomicrmw add ptr %asleep, i64 1 seq_cst
  call i32 @SleepConditionVariableSRW(ptr %condition, ptr %mutex, i32 -1, i32 0)  ; INFINITE
  atomicrmw sub ptr %asleep, i64 1 seq_cst
  call void @ReleaseSRWLockExclusive(ptr %mutex)
  ret void
}

define internal void @thread.wake_all(ptr %mutex, ptr %condition) {
  call void @AcquireSRWLockExclusive(ptr %mutex)
  call void @WakeAllConditionVariable(ptr %condition)
  call void @ReleaseSRWLockExclusive(ptr %mutex)
  ret void
}
