import numpy as np

from overflight.calibration.fusion_search import build_contest_fusion
from overflight.inference.fusion import EnsembleMember
from overflight.inference.member import MemberRecord
from overflight.training.settings import MemberSettings
from support.samples import LAND_SCHEME


def test_build_contest_fusion_matches_winner_weights():
    member_settings = {
        "resampled": {"family": "ocrnet", "tiles": {"classes": ["road", "grass"]}},
        "plain": {"family": "hrnet", "resample": {"rare_share": 0}},
        "road": {"family": "ocrnet", "tiles": {"classes": "road"}},
        "grass": {"family": "ocrnet", "tiles": {"classes": "grass"}},
        "not the winner's": {"family": "enet"},
    }
    records = {
        name: MemberRecord.model_construct(settings=MemberSettings(**settings).model_dump())
        for name, settings in member_settings.items()
    }
    members = [EnsembleMember(name, tuple(range(7))) for name in member_settings]
    fusion = build_contest_fusion(members, records, LAND_SCHEME, np.where(np.array(LAND_SCHEME.names) == "grass", 1, 9))
    assert {
        name: fusion.get_class_weights(name, LAND_SCHEME)[
            LAND_SCHEME.resolve_class_names("road", "grass", "forest")
        ].tolist()
        for name in member_settings
    } == {
        "resampled": [3, 2, 1],
        "plain": [1, 1, 1],
        "road": [3, 0, 0],
        "grass": [0, 2, 0],
        "not the winner's": [0, 0, 0],
    }
