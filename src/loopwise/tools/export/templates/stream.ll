; The functions of an exported stream. They check their arguments and the order of the calls, and
; leave all else to the entries of codegen/exported.py.

@export.input_sizes = private constant $input_sizes
@export.open_sizes = private constant $open_sizes
@export.result_sizes = private constant $result_sizes
@export.first_state = private constant $image  ; Zeros follow.

define internal i32 @export.start(ptr %memory) #1 {
  %status = call i32 @${prefix}_reset(ptr %memory)
  ret i32 %status
}

define i32 @${prefix}_reset(ptr %memory) #1 {
  %base = call ptr @export.open(ptr %memory)
  %is.unfit = icmp eq ptr %base, null
  br i1 %is.unfit, label %unfit, label %clear
unfit:
  ret i32 $error_memory
clear:
  $blocks
  call void @llvm.memset.p0.i64(ptr %state, i8 0, i64 $state_bytes, i1 false)
  call void @llvm.memcpy.p0.p0.i64(ptr %state, ptr @export.first_state, i64 $image_bytes, i1 false)
  %phase.at = getelementptr %Control, ptr %base, i64 0, i32 2
  store i64 0, ptr %phase.at
  ret i32 0
}

define i32 @${prefix}_push(ptr %memory$given$results) #1 {
  %accepted = call i32 @export.accept(ptr %memory, i64 $chunk, i64 0$given)
  %may.step = icmp eq i32 %accepted, 0
  br i1 %may.step, label %step, label %refuse
refuse:
  ret i32 %accepted
step:
  %status = call i32 @export.step(ptr %memory, i64 0$results)
  ret i32 %status
}

define i32 @${prefix}_end(ptr %memory, $size %count$given) #1 {
  %frames = $widened $size %count to i64
  %status = call i32 @export.accept(ptr %memory, i64 %frames, i64 1$given)
  ret i32 %status
}

define i32 @${prefix}_drain(ptr %memory$results) #1 {
  %status = call i32 @export.step(ptr %memory, i64 1$results)
  ret i32 %status
}

define i32 @${prefix}_pending(ptr %memory) #1 {
  %base = call ptr @export.open(ptr %memory)
  $blocks
  $pending_words
  %phase = call i32 @export.require_phase(ptr %base, i64 1)
  %has.ended = icmp eq i32 %phase, 0
  br i1 %has.ended, label %ask, label %none
none:
  ret i32 0
ask:
  %answer = call i32 @pending.private(ptr %words, i64 0, i64 1)
  ret i32 %answer
}

define internal i32 @export.require_phase(ptr %base, i64 %wanted) #1 {
  %is.unfit = icmp eq ptr %base, null
  br i1 %is.unfit, label %unfit, label %look
unfit:
  ret i32 $error_memory
look:
  %phase.at = getelementptr %Control, ptr %base, i64 0, i32 2
  %ended = load i64, ptr %phase.at
  %is.right = icmp eq i64 %ended, %wanted
  %status = select i1 %is.right, i32 0, i32 $error_order
  ret i32 %status
}

define internal i32 @export.accept(ptr %memory, i64 %frames, i64 %ends$given) #1 {
  %base = call ptr @export.open(ptr %memory)
  $blocks
  $input_arrays
  $accept_words
  %phase = call i32 @export.require_phase(ptr %base, i64 0)
  %is.open = icmp eq i32 %phase, 0
  br i1 %is.open, label %check, label %refuse
refuse:
  ret i32 %phase
check:
  %is.empty = icmp eq i64 %frames, 0
  %sizes = select i1 %is.empty, ptr @export.open_sizes, ptr @export.input_sizes
  %are.present = call i1 @export.are_sound(
      ptr %arrays, ptr %sizes, i64 $inputs, i64 $inputs, i64 0, i64 0, i1 false)
  %fits = icmp ule i64 %frames, $chunk
  %is.sound = and i1 %are.present, %fits
  br i1 %is.sound, label %take, label %unsound
unsound:
  ret i32 $error_argument
take:
  %status = call i32 @accept.private(ptr %words, i64 0, i64 1)
  %is.taken = icmp eq i32 %status, 0
  %ended = select i1 %is.taken, i64 %ends, i64 0
  %phase.at = getelementptr %Control, ptr %base, i64 0, i32 2
  store i64 %ended, ptr %phase.at
  ret i32 %status
}

define internal i32 @export.step(ptr %memory, i64 %ends$results) #1 {
  %base = call ptr @export.open(ptr %memory)
  $blocks
  $result_arrays
  $step_words
  %phase = call i32 @export.require_phase(ptr %base, i64 %ends)
  %is.due = icmp eq i32 %phase, 0
  br i1 %is.due, label %check, label %refuse
refuse:
  ret i32 %phase
check:
  %are.sound = call i1 @export.are_sound(
      ptr %arrays, ptr @export.result_sizes, i64 0, i64 $results_count, i64 0, i64 0, i1 false)
  br i1 %are.sound, label %run, label %unsound
unsound:
  ret i32 $error_argument
run:
  %before = load i64, ptr %state
  %status = call i32 @step.private(ptr %words, i64 0, i64 1)
  %has.failed = icmp ne i32 %status, 0
  br i1 %has.failed, label %failed, label %report
failed:
  call void @export.note_failure(ptr %base, ptr %state, i64 %before)
  ret i32 %status
report:
  $ranges
  ret i32 0
}

define i32 @${prefix}_process(ptr %memory, $size %count$given$results) #1 {
  %base = call ptr @export.open(ptr %memory)
  %frames = $widened $size %count to i64
  $blocks
  $all_arrays
  $process_words
  %phase = call i32 @export.require_phase(ptr %base, i64 0)
  %is.open = icmp eq i32 %phase, 0
  br i1 %is.open, label %check, label %refuse
refuse:
  ret i32 %phase
check:
  %spare = sub $size $grain, 1
  %rounded = add $size %count, %spare
  %quotient = udiv $size %rounded, $grain
  %chunks = $widened $size %quotient to i64
  %are.apart = call i1 @export.are_sound(
      ptr %arrays, ptr @export.open_sizes, i64 $inputs, i64 $arrays, i64 %frames, i64 %chunks,
      i1 $in_place)
  %fits = icmp ule i64 %frames, $most_frames
  %are.sound = and i1 %are.apart, %fits
  br i1 %are.sound, label %run, label %unsound
unsound:
  ret i32 $error_argument
run:
  %before = load i64, ptr %state
  %status = call i32 @process.private(ptr %words, i64 0, i64 1)
  %has.failed = icmp ne i32 %status, 0
  br i1 %has.failed, label %failed, label %report
failed:
  call void @export.note_failure(ptr %base, ptr %state, i64 %before)
  ret i32 %status
report:
  $counts
  ret i32 0
}

; The state starts with the count of chunks. If a call that failed ran some, their frames are lost.
define internal void @export.note_failure(ptr %base, ptr %state, i64 %before) #1 {
  %after = load i64, ptr %state
  %has.moved = icmp ne i64 %after, %before
  %phase.at = getelementptr %Control, ptr %base, i64 0, i32 2
  %phase = load i64, ptr %phase.at
  %next = select i1 %has.moved, i64 2, i64 %phase
  store i64 %next, ptr %phase.at
  ret void
}
