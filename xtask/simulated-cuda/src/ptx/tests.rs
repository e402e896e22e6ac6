//! Expected values are worked out by hand from the PTX manual.

use super::memory::bits;
use super::{Launch, load, run};
use crate::Fault;
use crate::global::Global;

const NAN: u64 = u32::MAX as u64;

/// Runs `body` on two blocks of two warps. `%rd1` points to a word of the thread's own, which holds its
/// number, and `%own` to one in shared memory. Returns each thread's `%out`, from the last block that ran.
fn launch(body: &str, reverse: bool) -> Result<Vec<u64>, Fault> {
    let ptx = format!(
        ".const .align 4 .b8 table[8] = {{5, 0, 0, 0, 7}}; .extern .shared .align 16 .b8 words[];
         .visible .entry other() {{ trap; }}
         .visible .entry test(.param .u64 in) {{
             ld.param.u64 %rd0, [in]; mul.wide.u32 %rd2, %tid.x, 4; add.s64 %rd1, %rd0, %rd2;
             mad.lo.s32 %own, %tid.x, 4, words; {body} st.global.u32 [%rd1+256], %out; ret;
         }}"
    );
    let mut global = Global::default();
    let numbers: Vec<_> = (0..128u32).flat_map(u32::to_le_bytes).collect();
    let (kernels, buffer) = (load(&ptx, &mut global)?, global.embed(&numbers));
    let parameters = buffer.to_le_bytes().into();
    run(
        &kernels[1],
        Launch { grid: [2, 1, 1], block: [64, 1, 1], shared_bytes: 256, parameters, reverse },
        &mut global,
    )?;
    Ok(global.bytes(buffer + 256, 256).unwrap().chunks(4).map(bits).collect())
}

fn words(body: &str) -> Vec<u64> {
    launch(body, false).unwrap()
}

fn fault(body: &str) -> Fault {
    launch(body, false).unwrap_err()
}

#[test]
fn lanes_that_part_meet_again_for_a_shuffle() {
    let count = "mov.u32 %r1, 0; $again: add.s32 %r1, %r1, 1; setp.le.u32 %p1, %r1, %tid.x; @%p1 bra $again;";
    assert_eq!(words(&format!("{count} shfl.sync.bfly.b32 %out|%p2, %r1, 1, 31, -1;"))[..4], [2, 1, 4, 3]);
}

#[test]
fn refuses_what_a_card_would_and_what_it_does_not_know() {
    assert!(fault("st.global.v2.u32 [%rd1], {%r1, %r1};").contains("misaligned"));
    assert!(fault("st.global.u32 [%rd1+260], %r1;").contains("illegal"));
    assert!(fault("st.shared.u32 [%own+256], %r1;").contains("illegal"));
    assert!(fault("vote.sync.any.pred %p1, 1, 0xffff;").contains("not those of the mask"));
    assert!(fault("wgmma.fence.sync.aligned;").contains("not simulated"));
}

#[test]
fn each_instruction_gives_the_manual_s_result() {
    let cases = [
        ("ld.const.u32 %out, [table+4];", 7),
        ("lop3.b32 %out, 0xf0, 0xcc, 0xaa, 0x1e;", 0x1e),
        ("shf.r.clamp.b32 %out, 1, 2, 40;", 2),
        ("shr.s32 %out, -8, 40;", NAN),
        ("brev.b32 %out, 6;", 0x6000_0000),
        ("clz.b32 %out, 256;", 23),
        ("bfind.s32 %out, -9;", 3),
        ("dp4a.s32.u32 %out, 0xff02, 0x0304, 10;", 15),
        ("cvt.rn.bf16x2.f32 %out, 0f3F800000, 0fC0000000;", 0x3f80_c000),
        ("setp.lt.u32 %p1, %laneid, 3; vote.sync.ballot.b32 %out, %p1, -1;", 7),
        ("shr.u32 %r1, %tid.x, 2; match.any.sync.b32 %out, %r1, -1;", 0xf00),
        ("redux.sync.add.u32 %out, %laneid, -1;", 496),
        // In segments of eight, the ninth lane has none before it.
        ("shfl.sync.up.b32 %out, %tid.x, 2, 0x1800, -1;", 9),
        ("shfl.sync.idx.b32 %out, %tid.x, 3, 0x181f, -1;", 11),
        ("setp.lt.u32 %p1, %tid.x, 40; bar.red.popc.u32 %out, 0, %p1;", 40),
        // Row 2, columns 2 and 3, come from lanes 9 and 13.
        ("movmatrix.sync.aligned.m8n8.trans.b16 %out, %tid.x;", 13 << 16 | 9),
    ];
    for (body, expected) in cases {
        assert_eq!(words(body)[9], expected, "{body}");
    }
}

#[test]
fn an_asynchronous_copy_lands_only_at_the_wait_that_covers_its_group() {
    let after = |read: usize, rest: &str| {
        let copy = format!("st.shared.u32 [%own], 1; cp.async.ca.shared.global [%own], [%rd1], 4, {read};");
        words(&format!("{copy} {rest} ld.shared.u32 %out, [%own];"))[9]
    };
    assert_eq!(after(4, "cp.async.commit_group; bar.sync 0;"), NAN);
    assert_eq!(after(4, "cp.async.wait_group 0;"), NAN);
    assert_eq!(after(4, "cp.async.commit_group; cp.async.wait_group 1;"), NAN);
    assert_eq!(after(4, "cp.async.commit_group; cp.async.commit_group; cp.async.wait_group 1;"), 9);
    assert_eq!(after(4, "cp.async.wait_all;"), 9);
    assert_eq!(after(0, "cp.async.wait_all;"), 0);
}

#[test]
fn warps_that_share_bytes_need_a_barrier_between_a_write_and_any_other_use() {
    let (write, read) =
        ("st.shared.u32 [%own], %tid.x;", "xor.b32 %r1, %own, 128; ld.shared.u32 %out, [%r1];");
    assert_eq!(words(&format!("{write} bar.sync 0; {read} bar.sync 0; {write}"))[1], 33);
    let races = [
        format!("{write} {read}"),
        format!("{write} bar.sync 0; ld.shared.u32 %out, [words+252]; {write}"),
        "st.shared.u32 [words], %tid.x;".into(),
    ];
    for race in races {
        assert!(fault(&race).contains("no barrier orders"), "{race}");
    }
    assert!(fault("bar.sync %warpid;").contains("different barriers"));
}

#[test]
fn in_reverse_the_last_block_and_the_last_warp_go_first() {
    let ticket = "atom.global.add.u32 %out, [%rd0], 1;";
    assert_eq!([false, true].map(|reverse| launch(ticket, reverse).unwrap()[0]), [64, 96]);
    assert_eq!([false, true].map(|reverse| launch("mov.u32 %out, %ctaid.x;", reverse).unwrap()[0]), [1, 0]);
}
