//! `doctor` on machines whose compilers would build the wrong thing.
#![cfg(not(feature = "cuda"))]

use super::{machine::*, *};

/// An nvcc that, like the real one, prefers `CPATH` to its own headers.
fn with_nvcc(machine: Machine, release: &str, codes: &str, gcc: u32) -> Machine {
    let nvcc = format!(
        r##"own="${{0%/*}}/include"
        case "$1" in
            --version) echo 'Cuda compilation tools, release {release}, V{release}.88' ;;
            --list-gpu-code) echo {codes} ;;
            --dryrun) echo "#\$ INCLUDES=\"-I$own\"" >&2 ;;
            -M) IFS=:; for directory in $CPATH "$own"; do
                    [ -e "$directory/cuda/std/utility" ] && echo "p.o : $directory/cuda/std/utility" && exit
                done; echo 'fatal error: cuda/std/utility: No such file or directory' >&2; exit 1 ;;
        esac"##
    );
    let machine = machine.program("nvcc", &nvcc).file("include/cuda/std/utility", "");
    machine.program("gcc", &format!("echo 'gcc (Debian {gcc}.2.0-14) {gcc}.2.0'"))
}

fn h100() -> Machine {
    Machine::with_gpu("580.65.06", "9.0")
}

fn sound() -> Machine {
    with_nvcc(h100(), "13.0", "sm_75 sm_90 sm_121", 12)
}

#[test]
fn a_toolkit_that_fits_has_no_problem_and_its_choices_are_shown() {
    let report = sound().doctor(0);
    assert_eq!(problems(&report), [""; 0]);
    assert_eq!(
        (&report["toolchain"]["nvcc"]["chosen_by"], &report["toolchain"]["compute_capability"]),
        (&json!("PATH"), &json!("9.0"))
    );
}

#[test]
fn each_misfit_is_a_finding_with_both_versions_and_the_fix() {
    let old_driver = || Machine::with_gpu("535.104.05", "9.0");
    let limited = with_nvcc(h100(), "13.0", "sm_90", 14)
        .file("include/crt/host_config.h", "#if __GNUC__ > 13");
    for (machine, code, versions, fix) in [
        (
            with_nvcc(h100(), "11.7", "sm_35 sm_87", 11),
            "nvcc-too-old-for-gpu",
            ["11.7", "9.0"],
            "cuda-version=13.0",
        ),
        (
            with_nvcc(Machine::with_gpu("580.65.06", "7.0"), "13.0", "sm_75 sm_121", 12),
            "nvcc-too-new-for-gpu",
            ["13.0", "7.0"],
            "cuda-version=12.9",
        ),
        (
            with_nvcc(old_driver().set("DRIVER_CUDA", "12020"), "12.4", "sm_90", 12),
            "nvcc-too-new-for-driver",
            ["12.4", "12.2"],
            "cuda-version=12.2",
        ),
        (
            with_nvcc(old_driver().set("DRIVER_CUDA", "0"), "12.4", "", 12),
            "nvcc-too-new-for-driver",
            ["12.4", "12.2"],
            "cuda-version=12.2",
        ),
        (
            with_nvcc(h100(), "12.2", "sm_90", 13),
            "host-compiler-too-new",
            ["gcc 13", "gcc 12"],
            "export NVCC_CCBIN=g++-12",
        ),
        (limited, "host-compiler-too-new", ["gcc 14", "gcc 13"], "export NVCC_CCBIN=g++-13"),
        (
            sound().set("CUDA_COMPUTE_CAP", "100"),
            "compute-cap-mismatch",
            ["10.0", "9.0"],
            "export CUDA_COMPUTE_CAP=90",
        ),
    ] {
        let report = machine.doctor(0);
        let found = finding(&report, code);
        assert_eq!(problems(&report), [code]);
        assert!(
            versions.iter().all(|version| found.0.contains(version)) && found.1.contains(fix),
            "{found:?}"
        );
    }
}

#[test]
fn two_toolkits_that_the_build_scripts_would_mix_are_found_and_the_fix_clears_it() {
    let machine = sound().program("other/nvcc", "echo 'release 12.9, V12.9.86'");
    let other = machine.path("other/nvcc").display().to_string();
    let machine = machine.set("NVCC", &other);
    let report = machine.doctor(0);
    assert_eq!(problems(&report), ["nvcc-disagreement"]);
    assert_eq!(problems(&machine.doctor_after(finding(&report, "nvcc-disagreement").1)), [""; 0]);
}

#[test]
fn a_stale_cuda_std_is_found_and_the_fix_clears_it_and_keeps_the_rest_as_text() {
    let machine = sound().file("old/cuda/std/utility", "");
    let (old, kept) = (machine.path("old").display().to_string(), "/my $(exit 1) 'headers'");
    let machine = machine
        .set("CPATH", &format!("{kept}:{old}/"))
        .set("NVCC_PREPEND_FLAGS", &format!("-O2 -isystem {old} -I{old}"));
    let report = machine.doctor(0);
    let (evidence, fix) = finding(&report, "cccl-shadowed");
    assert!(evidence.contains(&old), "{evidence}");

    let mended = machine.doctor_after(fix);
    assert_eq!(problems(&mended), [""; 0]);
    assert_eq!(
        (&mended["environment"]["CPATH"], &mended["environment"]["NVCC_PREPEND_FLAGS"]),
        (&json!(kept), &json!("-O2"))
    );

    let machine = sound();
    std::fs::remove_file(machine.path("include/cuda/std/utility")).unwrap();
    assert_eq!(problems(&machine.doctor(0)), ["cccl-missing"]);
}

#[test]
fn compiler_caches_give_their_hit_rates() {
    finding(&sound().doctor(0), "compiler-cache-missing");
    let sccache = r#"echo '{"stats": {"cache_hits": {"counts": {"Rust": 2, "CUDA": 1}}, "cache_misses": {"counts": {"Rust": 1}}}}'"#;
    let ccache = r"printf 'cache_miss\t990\ndirect_cache_hit\t6\npreprocessed_cache_hit\t4\n'";
    let report = sound().program("sccache", sccache).program("ccache", ccache).doctor(0);
    let caches = &report["toolchain"]["caches"];
    assert_eq!((&caches[0]["hit_rate"], &caches[1]["hit_rate"]), (&json!(0.01), &json!(0.75)));
    assert_eq!(finding(&report, "compiler-cache-cold").0, "ccache has 10 hits for 990 misses");
}

#[test]
fn the_metal_compiler_is_reported_either_way() {
    let found = Machine::without_gpu().program("xcrun", "echo /Xcode/metal").doctor(0);
    assert_eq!(
        found["metal"]["compiler"],
        json!({"available": true, "path": "/Xcode/metal", "error": null})
    );
    let missing = Machine::without_gpu()
        .program("xcrun", "echo 'unable to find utility' >&2; exit 72")
        .doctor(0);
    assert!(finding(&missing, "metal-compiler-missing").0.contains("unable to find utility"));
}
