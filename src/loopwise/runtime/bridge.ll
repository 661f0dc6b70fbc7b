; A CPython builtin of one argument, the feeds. Its `self` is a tuple that starts with the address
; of a table, which bridge.py fills in. $head is the size of an object's header.

%Array = type { [$head x i8], ptr, i32, ptr, ptr, ptr, ptr, i32 }  ; data, nd, dims, strides, base, descr, flags
%Descr = type { [$head x i8], ptr, i32 }                           ; typeobj; kind, type and byte order
; A lock; the entry and its words; the counts of inputs and of all arguments; dict, ndarray and the
; maker of arrays; the frames from which the GIL is released. For a stream: the most frames that it
; takes, the word for their count, the entry that measures the outputs, and the journal.
%Table = type { i64, ptr, ptr, i64, i64, ptr, ptr, ptr, i64, i64, ptr, ptr, ptr, [0 x %Argument] }
; Name, descr, rank, dims; a value that it must have, and its bytes; its word; the axis of time or
; -1, and the logged bytes of one frame or else of the whole; a stream's copy of it, and its bytes.
%Argument = type { ptr, ptr, i64, ptr, ptr, i64, i64, i64, i64, ptr, i64 }
%Journal = type { ptr, ptr, i64, ptr, i64, i64, i64, i64 }  ; See journal.py.

@_Py_NoneStruct = external global i8
declare ptr @PyTuple_GetItem(ptr, i64)
declare ptr @PyLong_AsVoidPtr(ptr)
declare ptr @PyLong_FromLongLong(i64)
declare ptr @PyDict_New()
declare ptr @PyDict_Copy(ptr)
declare i64 @PyDict_Size(ptr)
declare ptr @PyDict_GetItem(ptr, ptr)
declare i32 @PyDict_SetItem(ptr, ptr, ptr)
declare void @Py_IncRef(ptr)
declare void @Py_DecRef(ptr)
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare i32 @memcmp(ptr, ptr, i64)
declare ptr @memmove(ptr, ptr, i64)

define internal ptr @type_of(ptr %object) alwaysinline {
  %end = getelementptr i8, ptr %object, i64 $head
  %field = getelementptr ptr, ptr %end, i64 -1
  %type = load ptr, ptr %field
  ret ptr %type
}

define internal i32 @kind_of(ptr %descr) alwaysinline {
  %fields = load %Descr, ptr %descr
  %bytes = extractvalue %Descr %fields, 2
  %kind = and i32 %bytes, 16777215
  ret i32 %kind
}

; Puts the data of one feed among the words, if it is the dense array that the code expects.
define internal i1 @accept(ptr %feeds, ptr %record, ptr %array_type, ptr %words, ptr %frames) {
  %wanted = load %Argument, ptr %record
  %name = extractvalue %Argument %wanted, 0
  %object = call ptr @PyDict_GetItem(ptr %feeds, ptr %name)
  %is_absent = icmp eq ptr %object, null
  br i1 %is_absent, label %refuse, label %check_type
check_type:
  %type = call ptr @type_of(ptr %object)
  %is_array = icmp eq ptr %type, %array_type
  br i1 %is_array, label %check_header, label %refuse
check_header:
  %array = load %Array, ptr %object
  %descr = extractvalue %Array %array, 6
  %wanted_descr = extractvalue %Argument %wanted, 1
  %kind = call i32 @kind_of(ptr %descr)
  %wanted_kind = call i32 @kind_of(ptr %wanted_descr)
  %same_kind = icmp eq i32 %kind, %wanted_kind
  %nd = extractvalue %Array %array, 2
  %rank = sext i32 %nd to i64
  %wanted_rank = extractvalue %Argument %wanted, 2
  %same_rank = icmp eq i64 %rank, %wanted_rank
  %flags = extractvalue %Array %array, 7
  %layout = and i32 %flags, 257  ; NPY_ARRAY_C_CONTIGUOUS | NPY_ARRAY_ALIGNED
  %is_dense = icmp eq i32 %layout, 257
  %same_type = and i1 %same_kind, %same_rank
  %header_fits = and i1 %same_type, %is_dense
  br i1 %header_fits, label %find_time, label %refuse
find_time:
  %dims = extractvalue %Array %array, 3
  %wanted_dims = extractvalue %Argument %wanted, 3
  %axis = extractvalue %Argument %wanted, 7
  %has_time = icmp sge i64 %axis, 0
  br i1 %has_time, label %count_frames, label %check_shape
count_frames:  ; The first input with time says how many frames all must have.
  %own_place = getelementptr i64, ptr %dims, i64 %axis
  %own = load i64, ptr %own_place
  %earlier = load i64, ptr %frames
  %is_first = icmp slt i64 %earlier, 0
  %count = select i1 %is_first, i64 %own, i64 %earlier
  store i64 %count, ptr %frames
  %wanted_place = getelementptr i64, ptr %wanted_dims, i64 %axis
  store i64 %count, ptr %wanted_place
  br label %check_shape
check_shape:
  %dims_bytes = mul i64 %rank, 8
  %shape_order = call i32 @memcmp(ptr %dims, ptr %wanted_dims, i64 %dims_bytes)
  %same_shape = icmp eq i32 %shape_order, 0
  br i1 %same_shape, label %check_value, label %refuse
check_value:
  %data = extractvalue %Array %array, 1
  %word_index = extractvalue %Argument %wanted, 6
  %word = getelementptr ptr, ptr %words, i64 %word_index
  store ptr %data, ptr %word
  %value = extractvalue %Argument %wanted, 4
  %value_bytes = extractvalue %Argument %wanted, 5
  %value_order = call i32 @memcmp(ptr %data, ptr %value, i64 %value_bytes)
  %same_value = icmp eq i32 %value_order, 0
  ret i1 %same_value
refuse:
  ret i1 false
}

; Makes one output, and puts it in the results and its data among the words.
define internal i1 @provide(ptr %results, ptr %record, ptr %array_type, ptr %new_array, ptr %words) {
  %wanted = load %Argument, ptr %record
  %descr = extractvalue %Argument %wanted, 1
  %rank = extractvalue %Argument %wanted, 2
  %nd = trunc i64 %rank to i32
  %dims = extractvalue %Argument %wanted, 3
  call void @Py_IncRef(ptr %descr)
  %object = call ptr %new_array(ptr %array_type, ptr %descr, i32 %nd, ptr %dims, ptr null, ptr null, i32 0, ptr null)
  %failed = icmp eq ptr %object, null
  br i1 %failed, label %fail, label %keep
keep:
  %array = load %Array, ptr %object
  %data = extractvalue %Array %array, 1
  %word_index = extractvalue %Argument %wanted, 6
  %word = getelementptr ptr, ptr %words, i64 %word_index
  store ptr %data, ptr %word
  %name = extractvalue %Argument %wanted, 0
  %status = call i32 @PyDict_SetItem(ptr %results, ptr %name, ptr %object)
  call void @Py_DecRef(ptr %object)
  %kept = icmp eq i32 %status, 0
  ret i1 %kept
fail:
  ret i1 false
}

; Copies the feeds to the log from `start` on, as far as they fit. Gives where they end.
define internal i64 @log(ptr %table, i64 %inputs, ptr %words, i64 %frames, ptr %log, i64 %start, i64 %room) {
first:
  br label %next
next:
  %i = phi i64 [0, %first], [%after, %measure], [%after, %copy]
  %offset = phi i64 [%start, %first], [%end, %measure], [%end, %copy]
  %has_feed = icmp ult i64 %i, %inputs
  br i1 %has_feed, label %measure, label %done
measure:
  %after = add i64 %i, 1
  %record = getelementptr %Table, ptr %table, i64 0, i32 13, i64 %i
  %feed = load %Argument, ptr %record
  %axis = extractvalue %Argument %feed, 7
  %unit = extractvalue %Argument %feed, 8
  %has_time = icmp sge i64 %axis, 0
  %count = select i1 %has_time, i64 %frames, i64 1
  %bytes = mul i64 %unit, %count
  %end = add i64 %offset, %bytes
  %fits = icmp ule i64 %end, %room
  br i1 %fits, label %copy, label %next
copy:
  %word_index = extractvalue %Argument %feed, 6
  %word = getelementptr ptr, ptr %words, i64 %word_index
  %data = load ptr, ptr %word
  %place = getelementptr i8, ptr %log, i64 %offset
  call ptr @memmove(ptr %place, ptr %data, i64 %bytes)
  br label %next
done:
  ret i64 %offset
}

; Whether a feed differs from the stream's copy of it. The copy stands in for each that does not.
define internal i1 @has_news(ptr %table, i64 %inputs, ptr %words) {
first:
  br label %next
next:
  %i = phi i64 [0, %first], [%after, %look], [%after, %compare]
  %found = phi i1 [false, %first], [%found, %look], [%now_found, %compare]
  %has_feed = icmp ult i64 %i, %inputs
  br i1 %has_feed, label %look, label %done
look:
  %after = add i64 %i, 1
  %record = getelementptr %Table, ptr %table, i64 0, i32 13, i64 %i
  %feed = load %Argument, ptr %record
  %latest = extractvalue %Argument %feed, 9
  %has_copy = icmp ne ptr %latest, null
  br i1 %has_copy, label %compare, label %next
compare:
  %word_index = extractvalue %Argument %feed, 6
  %word = getelementptr ptr, ptr %words, i64 %word_index
  %data = load ptr, ptr %word
  %bytes = extractvalue %Argument %feed, 10
  %order = call i32 @memcmp(ptr %data, ptr %latest, i64 %bytes)
  %differs = icmp ne i32 %order, 0
  %passed = select i1 %differs, ptr %data, ptr %latest
  store ptr %passed, ptr %word
  %now_found = or i1 %found, %differs
  br label %next
done:
  ret i1 %found
}

; Keeps what it takes to undo the run that follows: its count of frames, and then its feeds.
define internal void @record(ptr %journal, ptr %table, i64 %inputs, ptr %words, i64 %frames) {
start:
  %fields = load %Journal, ptr %journal
  %log = extractvalue %Journal %fields, 3
  %room = extractvalue %Journal %fields, 4
  %used = extractvalue %Journal %fields, 5
  %calls = extractvalue %Journal %fields, 6
  %end = call i64 @log(ptr %table, i64 %inputs, ptr %words, i64 %frames, ptr %log, i64 8, i64 0)
  %needed = add i64 %used, %end
  %is_full = icmp ugt i64 %needed, %room
  %has_news = call i1 @has_news(ptr %table, i64 %inputs, ptr %words)
  %must_save = or i1 %is_full, %has_news
  br i1 %must_save, label %save, label %append
save:
  %state = extractvalue %Journal %fields, 0
  %checkpoint = extractvalue %Journal %fields, 1
  %state_bytes = extractvalue %Journal %fields, 2
  call ptr @memmove(ptr %checkpoint, ptr %state, i64 %state_bytes)
  %saved_place = getelementptr %Journal, ptr %journal, i64 0, i32 7
  store i64 %calls, ptr %saved_place
  br label %append
append:
  %offset = phi i64 [%used, %start], [0, %save]
  %entry = getelementptr i8, ptr %log, i64 %offset
  store i64 %frames, ptr %entry, align 1
  %feeds = add i64 %offset, 8
  %logged = call i64 @log(ptr %table, i64 %inputs, ptr %words, i64 %frames, ptr %log, i64 %feeds, i64 %room)
  %now_used = select i1 %has_news, i64 %room, i64 %logged
  %used_place = getelementptr %Journal, ptr %journal, i64 0, i32 5
  store i64 %now_used, ptr %used_place
  %one_more = add i64 %calls, 1
  %calls_place = getelementptr %Journal, ptr %journal, i64 0, i32 6
  store i64 %one_more, ptr %calls_place
  ret void
}

define internal ptr @none() alwaysinline {
  call void @Py_IncRef(ptr @_Py_NoneStruct)
  ret ptr @_Py_NoneStruct
}

define internal ptr @run(ptr %table, ptr %feeds) {
start:
  %fields = load %Table, ptr %table
  %entry = extractvalue %Table %fields, 1
  %words = extractvalue %Table %fields, 2
  %inputs = extractvalue %Table %fields, 3
  %arguments = extractvalue %Table %fields, 4
  %dict_type = extractvalue %Table %fields, 5
  %array_type = extractvalue %Table %fields, 6
  %new_array = extractvalue %Table %fields, 7
  %frames_word = extractvalue %Table %fields, 10
  %measure = extractvalue %Table %fields, 11
  %is_stream = icmp ne ptr %measure, null
  store i64 -1, ptr %frames_word
  %type = call ptr @type_of(ptr %feeds)
  %is_dict = icmp eq ptr %type, %dict_type
  br i1 %is_dict, label %count, label %decline
count:
  %given = call i64 @PyDict_Size(ptr %feeds)
  %is_complete = icmp eq i64 %given, %inputs
  br i1 %is_complete, label %next_input, label %decline
next_input:
  %i = phi i64 [0, %count], [%after_i, %input]
  %has_input = icmp ult i64 %i, %inputs
  br i1 %has_input, label %input, label %count_frames
input:
  %after_i = add i64 %i, 1
  %input_record = getelementptr %Table, ptr %table, i64 0, i32 13, i64 %i
  %fits = call i1 @accept(ptr %feeds, ptr %input_record, ptr %array_type, ptr %words, ptr %frames_word)
  br i1 %fits, label %next_input, label %decline
count_frames:
  %frames = load i64, ptr %frames_word
  br i1 %is_stream, label %limit_frames, label %begin_outputs
limit_frames:
  %most_frames = extractvalue %Table %fields, 9
  %are_few = icmp sle i64 %frames, %most_frames
  br i1 %are_few, label %measure_outputs, label %decline
measure_outputs:
  %verdict = call i32 %measure(ptr %words)
  %is_accepted = icmp eq i32 %verdict, 0
  br i1 %is_accepted, label %begin_outputs, label %report
begin_outputs:
  %results = call ptr @PyDict_New()
  %no_dict = icmp eq ptr %results, null
  br i1 %no_dict, label %raise, label %next_output
next_output:
  %o = phi i64 [%inputs, %begin_outputs], [%after_o, %output]
  %has_output = icmp ult i64 %o, %arguments
  br i1 %has_output, label %output, label %outputs_made
output:
  %after_o = add i64 %o, 1
  %output_record = getelementptr %Table, ptr %table, i64 0, i32 13, i64 %o
  %made = call i1 @provide(ptr %results, ptr %output_record, ptr %array_type, ptr %new_array, ptr %words)
  br i1 %made, label %next_output, label %raise
outputs_made:
  br i1 %is_stream, label %note, label %choose
note:
  %journal = extractvalue %Table %fields, 12
  call void @record(ptr %journal, ptr %table, i64 %inputs, ptr %words, i64 %frames)
  br label %choose
choose:
  %long_frames = extractvalue %Table %fields, 8
  %releases_gil = icmp sge i64 %frames, %long_frames
  br i1 %releases_gil, label %hold_feeds, label %short_run
short_run:
  %short_status = call i32 %entry(ptr %words)
  br label %finish
hold_feeds:  ; Another thread may empty the caller's dictionary meanwhile.
  %held = call ptr @PyDict_Copy(ptr %feeds)
  %not_held = icmp eq ptr %held, null
  br i1 %not_held, label %raise, label %long_run
long_run:
  %thread = call ptr @PyEval_SaveThread()
  %long_status = call i32 %entry(ptr %words)
  call void @PyEval_RestoreThread(ptr %thread)
  call void @Py_DecRef(ptr %held)
  br label %finish
finish:
  %status = phi i32 [%short_status, %short_run], [%long_status, %long_run]
  %succeeded = icmp eq i32 %status, 0
  br i1 %succeeded, label %succeed, label %fail
succeed:
  ret ptr %results
fail:
  call void @Py_DecRef(ptr %results)
  br label %report
report:
  %failure = phi i32 [%verdict, %measure_outputs], [%status, %fail]
  %wide_status = sext i32 %failure to i64
  %number = call ptr @PyLong_FromLongLong(i64 %wide_status)
  ret ptr %number
raise:
  call void @Py_DecRef(ptr %results)
  ret ptr null
decline:
  %nothing = call ptr @none()
  ret ptr %nothing
}

; The table's first word is a lock on its arena and its words.
define ptr @loopwise_call(ptr %self, ptr %feeds) {
  %address = call ptr @PyTuple_GetItem(ptr %self, i64 0)
  %table = call ptr @PyLong_AsVoidPtr(ptr %address)
  %was_busy = atomicrmw xchg ptr %table, i64 1 acquire
  %is_free = icmp eq i64 %was_busy, 0
  br i1 %is_free, label %free, label %busy
free:
  %result = call ptr @run(ptr %table, ptr %feeds)
  store atomic i64 0, ptr %table release, align 8
  ret ptr %result
busy:
  %nothing = call ptr @none()
  ret ptr %nothing
}
