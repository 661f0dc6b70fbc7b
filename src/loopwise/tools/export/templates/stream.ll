; The functions of an exported stream. Its state starts with three words, which the program reads:
; the number of the chunk, whether to take the steady path, and how many frames are real.

@export.sizes = private constant $sizes

declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)

define internal i32 @export.start(ptr %memory) #1 {
  ret i32 0
}

define i32 @${prefix}_reset(ptr %memory) #1 {
  %base = call ptr @export.open(ptr %memory)
  %is.unfit = icmp eq ptr %base, null
  br i1 %is.unfit, label %unfit, label %clear
unfit:
  ret i32 $error_memory
clear:
  %state = getelementptr i8, ptr %base, i64 $state
  call void @llvm.memset.p0.i64(ptr %state, i8 0, i64 $state_bytes, i1 false)
  %ended.at = getelementptr %Control, ptr %base, i64 0, i32 2
  store i64 0, ptr %ended.at
  ret i32 0
}

define i32 @${prefix}_push(ptr %memory$given$results) #1 {
  %base = call ptr @export.open(ptr %memory)
  %phase = call i32 @export.require_phase(ptr %base, i64 0)
  %may.push = icmp eq i32 %phase, 0
  br i1 %may.push, label %measure, label %refuse
refuse:
  ret i32 %phase
measure:
  %chunk = call i64 @export.chunks_run(ptr %base)
  %fits = icmp slt i64 %chunk, $most_chunks
  br i1 %fits, label %accept, label %too.long
too.long:
  ret i32 $error_length
accept:
  %is.staged = call i1 @export.accept(ptr %base, i64 $chunk$given)
  br i1 %is.staged, label %run, label %unsound
unsound:
  ret i32 $error_argument
run:
  %is.steady = icmp sge i64 %chunk, $warmup
  %status = call i32 @export.step(ptr %base, i1 true, i1 %is.steady$results)
  ret i32 %status
}

define i32 @${prefix}_end(ptr %memory, i64 %frames$given) #1 {
  %words = alloca { ptr, i64 }
  %base = call ptr @export.open(ptr %memory)
  %phase = call i32 @export.require_phase(ptr %base, i64 0)
  %may.end = icmp eq i32 %phase, 0
  br i1 %may.end, label %count, label %refuse
refuse:
  ret i32 %phase
count:
  %fits = icmp ule i64 %frames, $chunk
  br i1 %fits, label %sum, label %unsound
sum:
  %chunks = call i64 @export.chunks_run(ptr %base)
  %pushed = mul i64 %chunks, $chunk
  %length = add i64 %pushed, %frames
  %totals = getelementptr %Control, ptr %base, i64 0, i32 4
  store i64 0, ptr %totals
  %is.empty = icmp eq i64 %length, 0
  br i1 %is.empty, label %accept, label %measure
measure:
  store ptr %totals, ptr %words
  %length.at = getelementptr i64, ptr %words, i64 1
  store i64 %length, ptr %length.at
  %verdict = call i32 @lengths.private(ptr %words, i64 0, i64 1)
  %is.exact = icmp eq i32 %verdict, 0
  br i1 %is.exact, label %accept, label %inexact
inexact:
  ret i32 $error_length
accept:
  %is.staged = call i1 @export.accept(ptr %base, i64 %frames$given)
  br i1 %is.staged, label %end, label %unsound
unsound:
  ret i32 $error_argument
end:
  %ended.at = getelementptr %Control, ptr %base, i64 0, i32 2
  store i64 1, ptr %ended.at
  ret i32 0
}

define i32 @${prefix}_pending(ptr %memory) #1 {
  %base = call ptr @export.open(ptr %memory)
  %phase = call i32 @export.require_phase(ptr %base, i64 1)
  %has.ended = icmp eq i32 %phase, 0
  br i1 %has.ended, label %count, label %none
none:
  ret i32 0
count:
  %chunks = call i64 @export.chunks_run(ptr %base)
  %needed.at = getelementptr %Control, ptr %base, i64 0, i32 4
  %needed = load i64, ptr %needed.at
  %has.more = icmp slt i64 %chunks, %needed
  %result = zext i1 %has.more to i32
  ret i32 %result
}

define i32 @${prefix}_drain(ptr %memory$results) #1 {
  %base = call ptr @export.open(ptr %memory)
  %phase = call i32 @export.require_phase(ptr %base, i64 1)
  %has.ended = icmp eq i32 %phase, 0
  br i1 %has.ended, label %run, label %refuse
refuse:
  ret i32 %phase
run:
  %pending = call i32 @${prefix}_pending(ptr %memory)
  %has.more = icmp ne i32 %pending, 0
  %status = call i32 @export.step(ptr %base, i1 %has.more, i1 false$results)
  ret i32 %status
}

define internal i32 @export.require_phase(ptr %base, i64 %wanted) #1 {
  %is.unfit = icmp eq ptr %base, null
  br i1 %is.unfit, label %unfit, label %look
unfit:
  ret i32 $error_memory
look:
  %ended.at = getelementptr %Control, ptr %base, i64 0, i32 2
  %ended = load i64, ptr %ended.at
  %is.right = icmp eq i64 %ended, %wanted
  %status = select i1 %is.right, i32 0, i32 $error_order
  ret i32 %status
}

define internal i64 @export.chunks_run(ptr %base) #1 {
  %state = getelementptr i8, ptr %base, i64 $state
  %chunks = load i64, ptr %state
  ret i64 %chunks
}

; Copies the inputs: draining needs them later, and the caller may let outputs overwrite them.
define internal i1 @export.accept(ptr %base, i64 %frames$given) #1 {
  %is.missing = alloca i1
  store i1 false, ptr %is.missing
  $places
  $copies
  %real.at = getelementptr %Control, ptr %base, i64 0, i32 3
  store i64 %frames, ptr %real.at
  %failed = load i1, ptr %is.missing
  %result = xor i1 %failed, true
  ret i1 %result
}

; Copies the first %real frames of each row, and makes the others zero.
define internal void @export.stage(
    ptr %to, ptr %from, i64 %rows, i64 %frames, i64 %frame.bytes, i64 %real, ptr %is.missing) #1 {
entry:
  %row.bytes = mul i64 %frames, %frame.bytes
  %real.bytes = mul i64 %real, %frame.bytes
  %bytes = mul i64 %rows, %row.bytes
  %is.whole = icmp eq i64 %real, %frames
  br i1 %is.whole, label %look, label %clear
clear:
  call void @llvm.memset.p0.i64(ptr %to, i8 0, i64 %bytes, i1 false)
  br label %look
look:
  %wanted = mul i64 %rows, %real.bytes
  %is.empty = icmp eq i64 %wanted, 0
  br i1 %is.empty, label %done, label %needed
needed:
  %is.null = icmp eq ptr %from, null
  br i1 %is.null, label %missing, label %present
missing:
  store i1 true, ptr %is.missing
  ret void
present:
  %piece = select i1 %is.whole, i64 %bytes, i64 %real.bytes
  %stride = select i1 %is.whole, i64 %bytes, i64 %row.bytes
  br label %row
row:
  %offset = phi i64 [0, %present], [%next, %row]
  %source = getelementptr i8, ptr %from, i64 %offset
  %place = getelementptr i8, ptr %to, i64 %offset
  call void @llvm.memcpy.p0.p0.i64(ptr %place, ptr %source, i64 %piece, i1 false)
  %next = add i64 %offset, %stride
  %has.more = icmp ult i64 %next, %bytes
  br i1 %has.more, label %row, label %done
done:
  ret void
}

; Runs the staged chunk, unless the stream has been drained, and says which frames are valid.
define internal i32 @export.step(ptr %base, i1 %has.more, i1 %is.steady$results) #1 {
  %state = getelementptr i8, ptr %base, i64 $state
  %arena = getelementptr i8, ptr %base, i64 $arena
  %weights = getelementptr i8, ptr @export.weights, i64 $slack
  %real.at = getelementptr %Control, ptr %base, i64 0, i32 3
  $places
  $arrays
  $words
  %are.sound = call i1 @export.are_sound(ptr %arrays, ptr @export.sizes, i64 0, i64 $count)
  br i1 %are.sound, label %choose, label %unsound
unsound:
  ret i32 $error_argument
choose:
  %number = load i64, ptr %state
  %chunk = select i1 %has.more, i64 %number, i64 -1
  br i1 %has.more, label %run, label %report
run:
  %steady = zext i1 %is.steady to i64
  %steady.at = getelementptr i64, ptr %state, i64 1
  store i64 %steady, ptr %steady.at
  %real = load i64, ptr %real.at
  %frames.at = getelementptr i64, ptr %state, i64 2
  store i64 %real, ptr %frames.at
  %status = call i32 @$run.private(ptr %words, i64 0, i64 1)
  %has.failed = icmp ne i32 %status, 0
  br i1 %has.failed, label %failed, label %report
failed:
  ret i32 %status
report:
  store i64 0, ptr %real.at
  $reports
  ret i32 0
}

; Chunk number k gives the frames from k * frames - delay on, so number -1 gives none.
define internal void @export.report(
    ptr %valid, ptr %base, i64 %output, i64 %chunk, i64 %frames, i64 %delay) #1 {
  %given = mul i64 %chunk, %frames
  %early = sub i64 %delay, %given
  %first = call i64 @export.clamp(i64 %early, i64 0, i64 %frames)
  %total.at = getelementptr %Control, ptr %base, i64 0, i32 5, i64 %output
  %total = load i64, ptr %total.at
  %last = add i64 %total, %early
  %cut = call i64 @export.clamp(i64 %last, i64 %first, i64 %frames)
  %ended.at = getelementptr %Control, ptr %base, i64 0, i32 2
  %ended = load i64, ptr %ended.at
  %has.ended = icmp ne i64 %ended, 0
  %stop = select i1 %has.ended, i64 %cut, i64 %frames
  %count = sub i64 %stop, %first
  store i64 %first, ptr %valid
  %count.at = getelementptr i64, ptr %valid, i64 1
  store i64 %count, ptr %count.at
  ret void
}

define internal i64 @export.clamp(i64 %value, i64 %low, i64 %high) #1 {
  %is.high = icmp sgt i64 %value, %high
  %lowered = select i1 %is.high, i64 %high, i64 %value
  %is.low = icmp slt i64 %lowered, %low
  %result = select i1 %is.low, i64 %low, i64 %lowered
  ret i64 %result
}
